// One optimizer step with gradient accumulation over micro-batches, and the evaluation loss.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/micro_batch_runner.h"
#include "train/data/batches.h"
#include "train/optim/optimizer.h"

namespace kbit::train {

/// Splits each batch of `examples` into micro-batches within `limits`.
std::vector<MicroBatch> split_into_micro_batches(std::span<const BatchIndices> batches,
                                                 std::span<const Example> examples,
                                                 const MicroBatchLimits& limits);

struct StepResult {
  /// The loss and the accuracy are means over the trained tokens of all micro-batches.
  double loss = 0;
  double accuracy = 0;
  double grad_norm = 0;
  std::int64_t tokens = 0;
  /// False if the loss or the norm is not finite.
  bool is_applied = false;
};

/// Applies update number `count` (from 1), in which every trained token has the same weight. An
/// exception leaves the parameters and the optimizer state unchanged.
StepResult take_step(MicroBatchRunner& runner, Optimizer& optimizer,
                     std::span<const MicroBatch> micro_batches, std::int64_t count,
                     double learning_rate, std::uint64_t seed);

/// Returns the mean loss and token accuracy over the trained tokens of all `examples`.
Score mean_score(MicroBatchRunner& runner, std::span<const Example> examples,
                 const MicroBatchLimits& limits);

}  // namespace kbit::train
