// The reward functions of a run, or the metrics of an evaluation.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kbit/reward.h"

namespace kbit::train {

/// The scores of one batch.
struct RewardTable {
  /// The unweighted rewards, as [function][input].
  std::vector<std::vector<std::optional<double>>> rewards;
  /// The weighted sum for each input. It is nothing if no function gave a reward.
  std::vector<std::optional<double>> totals;
  /// What the functions logged. A name may occur several times.
  std::vector<std::pair<std::string, double>> metrics;
  /// Each column has a text for each input. They are user data, so only the terminal shows them.
  std::vector<std::pair<std::string, std::vector<std::string>>> extras;
};

/// Creating a set checks every name, pattern, file and program, but runs nothing. A child process
/// starts with the first batch, and ends with the set.
class RewardSet {
 public:
  /// Makes the set of `--reward-funcs`. Reward `models` come first, as in TRL, and take the first
  /// of `--reward-weights`. Throws an Error if there is no function at all.
  static RewardSet for_training(const RewardOptions& options,
                                std::vector<RewardFunction> models = {});
  /// Makes the set of `--metric`, which may be empty.
  static RewardSet for_metrics(const MetricOptions& options);

  /// Returns a unique name for each function, as in the metric `rewards/NAME/mean`. The names hold
  /// no pattern, path or command.
  std::vector<std::string> names() const;
  const std::vector<double>& weights() const { return weights_; }
  /// Describes the functions and weights for the resume check, without a pattern, path or command.
  std::string fingerprint() const;

  /// Throws an Error if a function needs a column that is not among the data's `columns`.
  void require_columns(std::span<const std::string> columns) const;

  /// Calls each function once. Throws an Error that names the function if it fails, takes too long,
  /// or does not give one finite value or nothing for each input.
  RewardTable score(const RewardBatch& batch) const;
  /// Ends the child processes, and throws an Error if one had written more lines than it was sent.
  void finish() const;

  /// A function with what the set needs to know about it.
  struct Member : RewardFunction {
    /// The function as the user wrote it, for messages.
    std::string spelling;
    /// Whatever determines the rewards besides the name, such as a pattern.
    std::string definition;
    bool needs_reference = false;
    std::function<void()> finish;
  };

 private:
  RewardSet(std::vector<Member> members, std::vector<double> weights);

  std::vector<Member> members_;
  std::vector<double> weights_;
};

}  // namespace kbit::train
