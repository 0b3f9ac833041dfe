// Runs groups of sequences through the model: to score them, to evaluate an objective, or to take
// an optimizer step. These functions make the micro-batches, and divide them among the replicas.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "runtime/micro_batch_runner.h"
#include "train/objective.h"
#include "train/optim/optimizer.h"

namespace kbit::train {

/// Returns the outputs of each group under `adapter`, without dropout or gradients. The arithmetic
/// is that of a training step, so on a CPU the same adapter gives the same bits as in one.
std::vector<GroupOutputs> score_groups(MicroBatchRunner& runner, const Adapter* adapter,
                                       std::span<const Group> groups, const OutputSpec& outputs);
/// Works like `score_groups` with the arithmetic of inference, and shows a progress bar.
std::vector<GroupOutputs> evaluate_groups(MicroBatchRunner& runner, const Adapter* adapter,
                                          std::span<const Group> groups, const OutputSpec& outputs);
/// Sets `Sequence::reference` to the token log-probabilities under `reference`.
void add_reference(MicroBatchRunner& runner, const Adapter* reference, std::span<Group> groups,
                   float temperature = 1);

struct StepLoss {
  double loss = 0;
  /// The source's metrics, and then the objective's.
  Metrics metrics;
};

/// Returns the loss of `step` under `adapter`, without dropout or gradients. It shows a progress
/// bar.
StepLoss evaluate_step(MicroBatchRunner& runner, const Adapter* adapter, const Objective& objective,
                       const Step& step);

struct StepResult : StepLoss {
  double grad_norm = 0;
  /// The tokens of all sequences. A shared prompt counts for each of them.
  std::int64_t tokens = 0;
  /// False if the loss or the norm is not finite.
  bool is_applied = false;
};

struct Update {
  /// The update's number, from 1.
  std::int64_t count = 1;
  double learning_rate = 0;
  /// Without a seed there is no dropout.
  std::optional<std::uint64_t> dropout_seed;
};

/// Accumulates the gradient of the step's loss, and updates `adapter`. An exception leaves the
/// parameters and the optimizer state unchanged.
StepResult take_step(MicroBatchRunner& runner, const Adapter& adapter, Optimizer& optimizer,
                     const Objective& objective, const Step& step, const Update& update);

}  // namespace kbit::train
