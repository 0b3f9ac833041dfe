#include "train/checkpoint/run_state.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "train/report/log_entry.h"

namespace kbit::train {
namespace {

constexpr std::string_view kTokenCount = "num_tokens";

template <class Count = std::int64_t>
Count count_in(const Json& json, const char* key) {
  // The limit leaves the counters room to grow without overflow.
  constexpr std::uint64_t kMax = std::numeric_limits<Count>::max() / 2;
  const Json& count = json.at(key);
  if (!count.is_number_unsigned() || count.get<std::uint64_t>() > kMax)
    throw error("{} is no count", key);
  return count;
}

LogEntry checked_entry(const Json& json) {
  count_in(json, "step");
  return entry_from_json(json);
}

bool counts_agree(const RunState& state) {
  const auto is_possible = [&](const auto& gap) { return gap.second < state.unlogged_steps; };
  return std::ranges::all_of(state.unlogged_gaps, is_possible) && state.step <= state.max_steps &&
         state.best_step <= state.step && state.updates <= state.step &&
         state.unlogged_steps <= state.updates &&
         state.skipped_in_a_row <= state.step - state.updates;
}

}  // namespace

std::string checkpoint_name(std::int64_t step) {
  return fmt::format("checkpoint-{}", step);
}

RunState RunState::read(const fs::path& folder) {
  const Json run = read_json_object(folder / kRunStateFile);
  const Json trainer = read_json_object(folder / kTrainerStateFile, SIZE_MAX);
  const auto refusal = [&](std::string_view reason) {
    return error("the state in {} is not as kbit writes it: {}", folder.string(), reason)
        .cure("resume from another checkpoint");
  };
  const CompatVersion compat = read_compat_version(run, folder / kRunStateFile);
  try {
    RunState state{.compat = compat,
                   .max_steps = count_in(trainer, "max_steps"),
                   .best_step = trainer.contains("best_global_step")
                                    ? count_in(trainer, "best_global_step")
                                    : 0,
                   .best_loss = trainer.value("best_metric", 0.0),
                   .pass_tokens = count_in<int>(run, "pass_tokens"),
                   .step = count_in(trainer, "global_step"),
                   .updates = count_in(run, "updates"),
                   .skipped_in_a_row = count_in(run, "skipped_in_a_row"),
                   .tokens = count_in(trainer, "num_input_tokens_seen"),
                   .epoch = trainer.at("epoch"),
                   .unlogged_steps = count_in(run, "unlogged_steps"),
                   .unlogged = checked_entry(run.at("unlogged"))};
    if (state.unlogged_steps == 0) state.unlogged = {};
    const Json gaps = run.value("unlogged_gaps", Json::object());
    for (const auto& [name, count] : gaps.items())
      state.unlogged_gaps[name] = count_in(gaps, name.c_str());
    state.tracker_runs = run.value("tracker_runs", state.tracker_runs);
    for (const auto& [name, value] : run.at("settings").items()) {
      state.settings.emplace_back(name, value.get<std::string>());
    }
    for (const Json& entry : trainer.at("log_history")) {
      state.history.push_back(checked_entry(entry));
    }
    if (!counts_agree(state)) throw Error("its counts contradict one another");
    return state;
  } catch (const Json::exception& failure) {
    throw refusal(failure.what());
  } catch (const Error& failure) {
    throw refusal(failure.cause());
  }
}

void RunState::write(const fs::path& folder) const {
  Json run{{kCompatVersionKey, static_cast<int>(compat)},
           {"settings", Json::object()},
           {"pass_tokens", pass_tokens},
           {"updates", updates},
           {"skipped_in_a_row", skipped_in_a_row},
           {"unlogged_steps", unlogged_steps},
           {"unlogged", entry_as_json(unlogged)}};
  // Earlier releases require this key.
  if (unlogged_steps == 0) run["unlogged"]["mean_token_accuracy"] = 0.0;
  if (!unlogged_gaps.empty()) run["unlogged_gaps"] = unlogged_gaps;
  if (!tracker_runs.empty()) run["tracker_runs"] = tracker_runs;
  for (const auto& [name, value] : settings) run["settings"][name] = value;
  write_json_file(folder / kRunStateFile, run);
  write_trainer_state(folder);
}

void RunState::write_trainer_state(const fs::path& folder) const {
  Json trainer{{"global_step", step},
               {"max_steps", max_steps},
               {"epoch", epoch},
               {"num_input_tokens_seen", tokens},
               {"log_history", Json::array()}};
  if (best_step != 0) {
    trainer["best_global_step"] = best_step;
    trainer["best_metric"] = best_loss;
    trainer["best_model_checkpoint"] = checkpoint_name(best_step);
  }
  for (const LogEntry& entry : history) trainer["log_history"].push_back(entry_as_json(entry));
  write_json_file(folder / kTrainerStateFile, trainer);
}

void RunState::add_unlogged(const LogEntry& values) {
  const auto is_given = [&](const std::string& name) {
    return !is_entry_field(name) && std::isfinite(values.metric(name).value_or(std::nan("")));
  };
  Metrics sums = std::move(unlogged.metrics);
  for (const Metric& metric : values.metrics) {
    if (!is_given(metric.name) || std::ranges::count(sums, metric.name, &Metric::name) > 0)
      continue;
    sums.push_back({metric.name, 0});
    if (unlogged_steps > 0 && metric.name != kTokenCount)
      unlogged_gaps[metric.name] = unlogged_steps;
  }
  for (auto& [name, sum] : sums) {
    if (is_given(name)) {
      sum = (name == kTokenCount ? 0 : sum) + *values.metric(name);
    } else if (name != kTokenCount) {
      ++unlogged_gaps[name];
    }
  }
  unlogged = {.step = values.step,
              .epoch = values.epoch,
              .loss = unlogged.loss + values.loss,
              .grad_norm = values.grad_norm,
              .learning_rate = values.learning_rate,
              .metrics = std::move(sums)};
  ++unlogged_steps;
}

LogEntry RunState::take_unlogged() {
  LogEntry entry = std::exchange(unlogged, {});
  const std::int64_t steps = std::exchange(unlogged_steps, 0);
  auto gaps = std::exchange(unlogged_gaps, {});
  entry.loss /= static_cast<double>(steps);
  for (auto& [name, value] : entry.metrics) {
    if (name != kTokenCount) value /= static_cast<double>(steps - gaps[name]);
  }
  return entry;
}

void RunState::require_settings(const Settings& wanted, const fs::path& checkpoint) const {
  std::map<std::string, std::array<std::optional<std::string>, 2>> both;
  for (const auto& [name, value] : settings) both[name][0] = value;
  for (const auto& [name, value] : wanted) both[name][1] = value;
  std::vector<std::string> differences;
  for (const auto& [name, values] : both) {
    if (values[0] == values[1]) continue;
    differences.push_back(fmt::format("{} was {} and is now {}", name, values[0].value_or("unset"),
                                      values[1].value_or("unset")));
  }
  if (differences.empty()) return;
  throw error("{} belongs to another run: {}", checkpoint.string(), fmt::join(differences, "; "))
      .cure("resume with the same options and data, or start a new run from it with --adapter");
}

}  // namespace kbit::train
