#include "train/eval/task_metric.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <set>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "runtime/model_state.h"

namespace kbit::train {
namespace {

EvalPrompts::Limits answer_limits(const MetricOptions& options, const Dataset& data,
                                  const DecoderSpec& spec, int batch) {
  if (options.max_answers < 0 || options.max_tokens < 0) {
    throw error("cannot give {} answers of {} tokens", options.max_answers, options.max_tokens)
        .cure("set --max-answers and --max-tokens to 1 or more");
  }
  const bool has_metric = !options.metric.empty();
  // A right answer may be far longer than the reference, as when it works its way to a number.
  const bool needs_room = has_metric || data.kind == RowKind::prompts;
  return {.max_prompts = options.max_answers > 0 ? options.max_answers
                         : has_metric            ? 1000
                                                 : 100,
          .answer_tokens = std::min(options.max_tokens, spec.max_positions),
          .batch = batch,
          .min_answer_tokens = needs_room && options.max_tokens == 0 ? 256 : 0,
          .only_last = has_metric};
}

}  // namespace

TaskMetric::TaskMetric(RewardSet metrics, const MetricOptions& options, const Dataset& data,
                       const ModelText& text, const std::string& eos_token, const DecoderSpec& spec,
                       int batch)
    : metrics_(std::move(metrics)),
      prompts_(data, text, eos_token, spec, answer_limits(options, data, spec, batch)) {
  if (prompts_.available() == 0) {
    throw error("{} needs prompts, but every row is trained from its start",
                options.metric.empty() ? spell_options("--generate") : spell_options("--metric"))
        .cure(
            "give chats, or rows with a prompt and an answer, or split a text with "
            "--response-template");
  }
  if (const auto count = static_cast<std::int64_t>(prompts_.size()); count < prompts_.available()) {
    log::info("note: the first {} of {} answers are generated; --max-answers changes that", count,
              prompts_.available());
  }
  std::set<std::string> columns;
  for (size_t i = 0; i < prompts_.size(); ++i) {
    const Json row = parse_json(prompts_.reward_input(i, {}).columns_json, "a row");
    for (const auto& [name, cell] : row.items()) columns.insert(name);
  }
  metrics_.require_columns(std::vector(columns.begin(), columns.end()));
}

RewardTable TaskMetric::exact_matches(const std::vector<std::string>& texts) const {
  RewardTable table;
  std::vector<std::optional<double>> matches(texts.size());
  for (size_t i = 0; i < texts.size(); ++i) {
    if (const std::optional<std::string> reference = prompts_.reference(i))
      matches[i] = trim(texts[i]) == trim(*reference) ? 1 : 0;
  }
  if (std::ranges::any_of(matches, &std::optional<double>::has_value))
    table.rewards.push_back(std::move(matches));
  return table;
}

ScoredAnswers TaskMetric::measure(Backend& backend, Decoder& decoder, Compute compute,
                                  const std::shared_ptr<const Adapter>& adapter,
                                  const std::string& name) const {
  ScoredAnswers result;
  std::vector<RewardInput>& inputs = result.batch.inputs;
  for (const auto& completion : prompts_.generate(backend, decoder, compute, adapter)) {
    if (completion.finish == Finish::failed) throw not_finite_error();
    result.texts.push_back(prompts_.text_of(completion.ids));
    inputs.push_back(prompts_.reward_input(inputs.size(), completion));
  }
  std::vector<std::string> names = metrics_.names();
  if (names.empty()) {
    result.scores = exact_matches(result.texts);
    names.resize(result.scores.rewards.size(), "exact_match");
  } else {
    if (const auto cut = std::ranges::count(inputs, true, &RewardInput::is_truncated); cut > 0) {
      log::info("note: {} of {} answers of {} reached the limit of --max-tokens", cut,
                inputs.size(), name);
    }
    result.scores = metrics_.score(result.batch);
    metrics_.finish();
  }
  for (const auto& [key, value] : result.scores.metrics)
    log::info("{} of {}: {}", key, name, value);

  const std::vector<std::uint64_t> keys = example_keys(prompts_.data());
  for (size_t metric = 0; metric < names.size(); ++metric) {
    const std::vector<std::optional<double>>& scores = result.scores.rewards[metric];
    std::vector<RowSum> rows(keys.size());
    for (size_t i = 0; i < scores.size(); ++i) {
      RowSum& row = rows[prompts_.example_of(i)];
      if (scores[i]) row = {row.sum + *scores[i], row.count + 1};
    }
    if (const auto skipped = std::ranges::count_if(scores, std::logical_not()); skipped > 0) {
      log::warning("{} does not apply to {} of {} answers of {}, which it leaves out",
                   names[metric], skipped, scores.size(), name);
    }
    result.series.push_back({names[metric], keys, std::move(rows)});
  }
  return result;
}

}  // namespace kbit::train
