#include "cli/commands/row_evaluation.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <functional>
#include <set>
#include <utility>
#include <vector>

#include <fmt/core.h>
#include <nlohmann/json.hpp>
#include <unistd.h>

#include "base/figure_table.h"
#include "base/strings.h"
#include "base/table.h"
#include "cli/commands/confusion_table.h"
#include "cli/output.h"

namespace kbit::cli {
namespace {

/// Returns null if `whole` is 0.
Json fraction_of(std::int64_t part, std::int64_t whole) {
  return whole > 0 ? Json(static_cast<double>(part) / static_cast<double>(whole)) : Json();
}

Json score_as_json(const RowScore& side, const ModelInfo& model) {
  Json json{{"loss", side.loss}};
  if (model.labels.empty())
    json.update({{"perplexity", std::exp(side.loss)}, {"mean_token_accuracy", side.accuracy}});
  if (side.f1)
    json.update({{"f1", *side.f1}, {"labels", model.labels}, {"confusion", side.confusion}});
  if (const AnswerScore& score = side.score; score.answers > 0) {
    json["exact_match"] = fraction_of(score.exact_matches, score.answers);
    json["tool_call_rate"] = fraction_of(score.calls_made, score.calls_expected);
    json["tool_call_match"] = fraction_of(score.calls_right, score.calls_expected);
    json["needless_tool_calls"] = score.needless_calls;
  }
  for (const Figure& figure : side.figures) json[figure.name] = figure.value;
  json["metrics"] = describe_as_json(side.figures);
  return json;
}

Json evaluation_as_json(const RowEvaluation& result) {
  Json report{{"rows", result.rows}, {"tokens", result.tokens}};
  report.update(score_as_json(result, result.model));
  if (result.base) report["base"] = score_as_json(*result.base, result.model);
  for (size_t i = 0; i < result.prompts.size(); ++i) {
    Json answer{{"prompt", result.prompts[i]},
                {"reference", result.references[i]},
                {"answer", result.answers[i]}};
    if (result.base) answer["base_answer"] = result.base->answers[i];
    report["answers"].push_back(std::move(answer));
  }
  report["model"] = describe_as_json(result.model);
  return report;
}

struct LabelledScore {
  std::string label;
  const RowScore* score;
};

/// Labels each model by the last part of its name, if those differ.
std::vector<LabelledScore> labelled_scores(std::span<const std::string> names,
                                           std::span<const RowEvaluation> results) {
  const RowEvaluation& first = results.front();
  if (results.size() == 1 && first.base) return {{"base", &*first.base}, {"adapter", &first}};
  if (results.size() == 1) return {{"model", &first}};
  std::vector<LabelledScore> scores;
  std::set<std::string> distinct;
  for (size_t i = 0; i < names.size(); ++i) {
    scores.push_back({std::filesystem::path(names[i]).filename(), &results[i]});
    if (!scores.back().label.empty()) distinct.insert(scores.back().label);
  }
  for (size_t i = 0; distinct.size() < names.size() && i < names.size(); ++i)
    scores[i].label = names[i];
  return scores;
}

std::string side_by_side(const RowEvaluation& result, std::span<const LabelledScore> scores) {
  constexpr size_t kShown = 5;
  const auto labelled = [](std::string_view label, std::string_view text) {
    constexpr size_t kIndent = 9;
    return fmt::format("{:<{}}{}\n", label, kIndent,
                       printable_lines(trim(text), std::string(kIndent, ' ')));
  };
  std::string lines;
  for (size_t i = 0; i < std::min(kShown, result.prompts.size()); ++i) {
    lines += labelled("prompt", result.prompts[i]);
    if (!result.references[i].empty()) lines += labelled("data", result.references[i]);
    for (const auto& [label, score] : scores) lines += labelled(label, score->answers[i]);
    lines += "\n";
  }
  if (result.prompts.size() > kShown)
    lines += fmt::format("--save-answers FILE writes all {} answers.\n\n", result.prompts.size());
  return lines;
}

/// Returns the scores that have no interval. Exact matches are left to `--metric` if it is given.
std::string count_table(std::span<const LabelledScore> scores, bool has_metric,
                        const Terminal& terminal) {
  const RowScore& first = *scores.front().score;
  TextTable table("lr");
  bool is_empty = true;
  const auto add = [&](const char* name, const std::function<std::string(const RowScore&)>& of) {
    std::vector<std::string> header{""};
    std::vector<TextTable::Cell> cells{name};
    for (const auto& [label, score] : scores) {
      header.push_back(label);
      cells.emplace_back(of(*score));
    }
    if (std::exchange(is_empty, false)) table.add_header(header);
    table.add_row(std::move(cells));
  };
  const auto out_of = [](std::int64_t AnswerScore::* part, std::int64_t AnswerScore::* whole) {
    return
        [=](const RowScore& s) { return fmt::format("{} of {}", s.score.*part, s.score.*whole); };
  };
  if (first.f1)
    add("macro F1", [](const RowScore& s) { return s.f1 ? fmt::format("{:.3f}", *s.f1) : ""; });
  if (!has_metric && !std::isnan(first.accuracy))
    add("perplexity", [](const RowScore& s) { return fmt::format("{:.5g}", std::exp(s.loss)); });
  if (!has_metric && first.score.answers > 0)
    add("exact match", out_of(&AnswerScore::exact_matches, &AnswerScore::answers));
  if (first.score.calls_expected > 0) {
    add("tool calls made", out_of(&AnswerScore::calls_made, &AnswerScore::calls_expected));
    add("tool calls right", out_of(&AnswerScore::calls_right, &AnswerScore::calls_expected));
  }
  if (first.score.calls_expected > 0 && first.score.calls_expected < first.score.answers) {
    add("needless calls", [](const RowScore& s) {
      return fmt::format("{} of {}", s.score.needless_calls,
                         s.score.answers - s.score.calls_expected);
    });
  }
  return is_empty ? "" : table.render(terminal) + "\n";
}

std::string scope_line(const RowEvaluation& result, std::span<const LabelledScore> scores) {
  std::string line = "over " + counted(result.rows, "row");
  if (result.tokens > 0) line += " with " + counted(result.tokens, "trained token");
  if (!result.prompts.empty()) line += " and " + counted(std::ssize(result.prompts), "answer");
  if (scores.size() > 1) line += "; changes are from " + printable(scores.front().label);
  return line + "\n";
}

}  // namespace

void print_row_evaluations(std::span<const std::string> names,
                           std::span<const RowEvaluation> results, const RowEvalOptions& options,
                           bool as_json) {
  const RowEvaluation& first = results.front();
  if (as_json && results.size() == 1) return print_json(evaluation_as_json(first));
  if (as_json) {
    Json models = Json::array();
    for (size_t i = 0; i < results.size(); ++i) {
      models.push_back({{"name", names[i]}});
      models.back().update(evaluation_as_json(results[i]));
    }
    return print_json({{"models", std::move(models)}});
  }
  const Terminal terminal = Terminal::of(STDOUT_FILENO);
  const std::vector<LabelledScore> scores = labelled_scores(names, results);
  std::vector<ModelFigures> figures;
  figures.reserve(scores.size());
  for (const auto& [label, score] : scores) figures.push_back({label, score->figures});
  const bool shows_answers = results.size() == 1 && options.generate;
  if (results.size() == 1 && first.f1) print(confusion_table(first, terminal) + "\n");
  print((shows_answers ? side_by_side(first, scores) : "") +
        count_table(scores, !options.metric.empty(), terminal) + figure_table(figures, terminal) +
        scope_line(first, scores));
}

}  // namespace kbit::cli
