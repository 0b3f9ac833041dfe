// The log of a training run.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kbit {

/// A value under TRL's name for it, such as "mean_token_accuracy" or "rewards/margins".
struct Metric {
  std::string name;
  double value = 0;

  bool operator==(const Metric&) const = default;
};

using Metrics = std::vector<Metric>;

/// An entry of Trainer's `log_history`. An evaluation has `eval_loss`, and any other entry has
/// `loss`, `grad_norm` and `learning_rate`.
struct LogEntry {
  std::int64_t step = 0;
  double epoch = 0;
  /// The mean loss of the steps since the previous entry.
  double loss = 0;
  /// The gradient norm before clipping.
  double grad_norm = 0;
  double learning_rate = 0;
  std::optional<double> eval_loss;
  /// The training method's metrics, as means over the steps since the previous entry. Those of an
  /// evaluation have no `eval_` prefix here.
  Metrics metrics;
  /// With `eval_loss`, the answers to the first held-out prompts. They are not stored, so the
  /// entries from before a resumed checkpoint have none.
  std::vector<std::string> samples;

  /// Returns one of `metrics`. "loss" gives `eval_loss` or `loss`, whichever the entry has.
  std::optional<double> metric(std::string_view name) const;
  /// Returns all values but the step and the epoch, under their names in trainer_state.json. In an
  /// evaluation, these start with `eval_`.
  Metrics values() const;
};

}  // namespace kbit
