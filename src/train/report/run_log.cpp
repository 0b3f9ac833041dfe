#include "train/report/run_log.h"

#include <algorithm>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "options/groups.h"

namespace kbit {
namespace {

/// Whether any option for a new adapter differs from its default.
bool has_lora_options(TrainOptions given) {
  TrainOptions defaults;
  const auto value_of = [](const options::Option& option) { return option.value.show(); };
  return !std::ranges::equal(options::lora_group(given).rows, options::lora_group(defaults).rows,
                             {}, value_of, value_of);
}

void name_trained_tokens(const AdapterPlan& adapter, const text::Tokenizer& tokenizer) {
  for (const AdapterTensor& tensor : adapter.tensors) {
    std::vector<std::string> names;
    names.reserve(tensor.tokens.size());
    for (const TokenId id : tensor.tokens) names.emplace_back(tokenizer.spelling(id));
    if (names.empty()) continue;
    log::info("tokens: also training the rows of {} in {}, which the base has not learned",
              first_few(names), tensor.site.path);
  }
}

void warn_of_zero_learning_rate(const TrainOptions& options, const train::TrainingPlan& plan) {
  const std::int64_t steps = plan.batches.steps();
  if (options.warmup_steps != 0 && options.warmup_ratio != 0)
    log::info("note: --warmup-ratio has no effect beside --warmup-steps");
  if (options.learning_rate == 0) {
    log::warning("--learning-rate is 0, so the adapter will learn nothing");
  } else if (plan.schedule.warmup_steps() >= steps) {
    log::warning(
        "the warm-up takes the whole run, so the learning rate never reaches --learning-rate; "
        "shorten it, or train for longer");
  }
}

void warn_of_rising_loss(const TrainResult& result) {
  std::vector<double> training;
  std::vector<double> held_out;
  for (const LogEntry& entry : result.history) {
    if (entry.step > result.adapter_step) break;
    entry.eval_loss ? held_out.push_back(*entry.eval_loss) : training.push_back(entry.loss);
  }
  // The training loss is measured on different rows each time, so it needs a larger margin.
  const bool is_held_out = !held_out.empty();
  const std::vector<double>& losses = is_held_out ? held_out : training;
  if (losses.empty() || losses.back() <= (is_held_out ? 1.05 : 2) * losses.front()) return;
  log::warning(
      "the {} loss rose from {:.4f} to {:.4f}, so the adapter is probably worse than "
      "what it started from; try a lower --learning-rate or fewer epochs",
      is_held_out ? "held-out" : "training", losses.front(), losses.back());
}

}  // namespace

void log_plan(const OpenedModel& opened, const TrainOptions& options, const ResourcePlan& resources,
              const train::ModelText& text, const train::TrainingPlan& plan,
              const train::Settings& settings) {
  log_warnings(resources.model);
  if (!opened.adapter_plan) {
    for (const std::string& warning : resources.adapter.warnings) log::warning("{}", warning);
  }
  if (opened.adapter && has_lora_options(options)) {
    log::warning("the options for a new adapter have no effect: {} keeps its own settings",
                 opened.adapter->name());
  }
  warn_of_zero_learning_rate(options, plan);
  std::vector<std::string> pairs;
  for (const auto& [name, value] : settings) pairs.push_back(name + " " + value);
  log::info("settings: {}", fmt::join(pairs, "; "));
  const train::Dataset& rows = plan.data.train;
  const std::vector<std::int64_t> sizes = resources.adapter.parameter_sizes();
  log::info("data: {} with {} tokens, {} of them trained; {} held out",
            counted(std::ssize(rows.examples), "example"), rows.tokens(), rows.trained_tokens(),
            counted(std::ssize(plan.data.held_out.examples), "example"));
  log::info("run: {} ({} an epoch, {} of warm-up) on {} parameters",
            counted(plan.batches.steps(), "step"), plan.batches.steps_per_epoch(),
            plan.schedule.warmup_steps(), std::reduce(sizes.begin(), sizes.end()));
  if (resources.model.ranks > 1 || opened.data_parallel_size > 1) {
    log::info("ranks: {} for each model, times {} that divide each batch; memory is for each rank",
              resources.model.ranks, opened.data_parallel_size);
  }
  log::info("memory: {}", train::describe(resources.memory));
  name_trained_tokens(resources.adapter, *text.tokenizer);
}

void log_samples(std::string_view label, std::span<const std::string> texts) {
  constexpr size_t kShownBytes = 240;
  for (size_t i = 0; i < texts.size(); ++i) {
    const size_t end = utf8::floor_boundary(texts[i], kShownBytes);
    log::info("  {} {}: {}{}", label, i + 1, Json(texts[i].substr(0, end)).dump(),
              end < texts[i].size() ? "..." : "");
  }
}

void warn_about_result(const TrainResult& result, const train::RunState& state) {
  warn_of_rising_loss(result);
  if (state.best_step == 0 || result.eval_loss <= 1.01 * state.best_loss) return;
  log::warning(
      "{} had a lower held-out loss, {:.4f}, so the later steps overfit; use that folder, or add "
      "--load-best-model-at-end",
      train::checkpoint_name(state.best_step), state.best_loss);
}

}  // namespace kbit
