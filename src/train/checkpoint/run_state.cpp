#include "train/checkpoint/run_state.h"

#include <array>
#include <cmath>
#include <limits>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"

namespace kbit::train {
namespace {

Json entry_as_json(const LogEntry& entry) {
  Json json{{"step", entry.step}, {"epoch", entry.epoch}};
  if (entry.eval_loss) {
    json["eval_loss"] = *entry.eval_loss;
    json["eval_mean_token_accuracy"] = entry.accuracy;
  } else {
    json["loss"] = entry.loss;
    json["grad_norm"] = entry.grad_norm;
    json["learning_rate"] = entry.learning_rate;
    json["mean_token_accuracy"] = entry.accuracy;
  }
  return json;
}

template <class Count = std::int64_t>
Count count_in(const Json& json, const char* key) {
  // The limit leaves the counters room to grow without overflow.
  constexpr std::uint64_t kMax = std::numeric_limits<Count>::max() / 2;
  const Json& count = json.at(key);
  if (!count.is_number_unsigned() || count.get<std::uint64_t>() > kMax)
    throw error("{} is no count", key);
  return count;
}

LogEntry entry_from_json(const Json& json) {
  LogEntry entry{.step = count_in(json, "step"), .epoch = json.at("epoch")};
  if (json.contains("eval_loss")) {
    // JSON stores a value that is not finite as null.
    entry.eval_loss = json["eval_loss"].is_null() ? std::nan("") : json["eval_loss"].get<double>();
    entry.accuracy = json.at("eval_mean_token_accuracy");
  } else {
    entry.loss = json.at("loss");
    entry.grad_norm = json.at("grad_norm");
    entry.learning_rate = json.at("learning_rate");
    entry.accuracy = json.at("mean_token_accuracy");
  }
  return entry;
}

bool counts_agree(const RunState& state) {
  return state.step <= state.max_steps && state.best_step <= state.step &&
         state.updates <= state.step && state.unlogged_steps <= state.updates &&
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
                   .unlogged = entry_from_json(run.at("unlogged"))};
    for (const auto& [name, value] : run.at("settings").items()) {
      state.settings.emplace_back(name, value.get<std::string>());
    }
    for (const Json& entry : trainer.at("log_history")) {
      state.history.push_back(entry_from_json(entry));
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
