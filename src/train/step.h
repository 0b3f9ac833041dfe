// From examples to passes, and from passes to an update or a loss.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/micro_batch_runner.h"
#include "train/data/batches.h"
#include "train/optim/optimizer.h"

namespace kbit::train {

/// Cuts each batch of `examples` into passes within `limits`.
std::vector<MicroBatch> split_into_micro_batches(std::span<const BatchIndices> batches,
                                                 std::span<const Example> examples,
                                                 const MicroBatchLimits& limits);

struct StepResult {
  /// Means over the trained tokens of all passes.
  double loss = 0;
  double accuracy = 0;
  double grad_norm = 0;
  std::int64_t tokens = 0;
  /// False if the loss or the norm is not finite.
  bool is_applied = false;
};

/// Makes update number `count` (from 1), in which every trained token has the same weight. After an
/// exception, the parameters and the optimizer's state are as they were.
StepResult take_step(MicroBatchRunner& runner, Optimizer& optimizer,
                     std::span<const MicroBatch> micro_batches, std::int64_t count,
                     double learning_rate, std::uint64_t seed);

/// The means over the trained tokens of all `examples`.
Score mean_score(MicroBatchRunner& runner, std::span<const Example> examples,
                 const MicroBatchLimits& limits);

}  // namespace kbit::train
