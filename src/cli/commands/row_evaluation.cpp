#include "cli/commands/row_evaluation.h"

#include <cmath>
#include <functional>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/output.h"

namespace kbit::cli {
namespace {

/// Returns null if `whole` is 0.
Json fraction_of(std::int64_t part, std::int64_t whole) {
  return whole > 0 ? Json(static_cast<double>(part) / static_cast<double>(whole)) : Json();
}

Json score_as_json(const RowScore& side) {
  Json json{{"loss", side.loss},
            {"perplexity", std::exp(side.loss)},
            {"mean_token_accuracy", side.accuracy}};
  if (const AnswerScore& score = side.score; score.answers > 0) {
    json["exact_match"] = fraction_of(score.exact_matches, score.answers);
    json["tool_call_rate"] = fraction_of(score.calls_made, score.calls_expected);
    json["tool_call_match"] = fraction_of(score.calls_right, score.calls_expected);
    json["needless_tool_calls"] = score.needless_calls;
  }
  return json;
}

std::string labelled(std::string_view label, std::string_view text) {
  constexpr size_t kIndent = 9;
  return fmt::format("{:<{}}{}\n", label, kIndent,
                     printable_lines(trim(text), std::string(kIndent, ' ')));
}

std::string side_by_side(const RowEvaluation& result) {
  constexpr size_t kShown = 5;
  std::string lines;
  for (size_t i = 0; i < std::min(kShown, result.prompts.size()); ++i) {
    lines += labelled("prompt", result.prompts[i]) + labelled("data", result.references[i]);
    if (result.base) lines += labelled("base", result.base->answers[i]);
    lines += labelled(result.base ? "adapter" : "model", result.answers[i]) + "\n";
  }
  if (result.prompts.size() > kShown)
    lines += fmt::format("--json has all {} answers.\n\n", result.prompts.size());
  return lines;
}

std::string score_table(const RowEvaluation& result) {
  std::string lines =
      fmt::format("{:<20}{}\n", "", result.base ? "        base     adapter" : "       model");
  const auto add = [&](std::string_view name,
                       const std::function<std::string(const RowScore&)>& of) {
    lines += fmt::format("{:<20}", name);
    if (result.base) lines += fmt::format("{:>12}", of(*result.base));
    lines += fmt::format("{:>12}\n", of(result));
  };
  const auto add_count = [&](std::string_view name, std::int64_t AnswerScore::* part,
                             std::int64_t whole) {
    if (whole == 0) return;
    add(name, [&](const RowScore& s) { return fmt::format("{} of {}", s.score.*part, whole); });
  };
  add("loss", [](const RowScore& s) { return fmt::format("{:.4f}", s.loss); });
  add("perplexity", [](const RowScore& s) { return fmt::format("{:.5g}", std::exp(s.loss)); });
  add("token accuracy", [](const RowScore& s) { return fmt::format("{:.1f}%", 100 * s.accuracy); });
  const AnswerScore& score = result.score;
  add_count("exact match", &AnswerScore::exact_matches, score.answers);
  add_count("tool calls made", &AnswerScore::calls_made, score.calls_expected);
  add_count("tool calls right", &AnswerScore::calls_right, score.calls_expected);
  if (score.calls_expected > 0)
    add_count("needless calls", &AnswerScore::needless_calls, score.answers - score.calls_expected);
  return lines + fmt::format("over {} in {}\n", counted(result.tokens, "trained token"),
                             counted(result.rows, "row"));
}

}  // namespace

void print_row_evaluation(const RowEvaluation& result, bool as_json) {
  if (!as_json) return print(side_by_side(result) + score_table(result));
  Json report{{"rows", result.rows}, {"tokens", result.tokens}};
  report.update(score_as_json(result));
  if (result.base) report["base"] = score_as_json(*result.base);
  for (size_t i = 0; i < result.prompts.size(); ++i) {
    Json answer{{"prompt", result.prompts[i]},
                {"reference", result.references[i]},
                {"answer", result.answers[i]}};
    if (result.base) answer["base_answer"] = result.base->answers[i];
    report["answers"].push_back(std::move(answer));
  }
  report["model"] = describe_as_json(result.model);
  print_json(report);
}

}  // namespace kbit::cli
