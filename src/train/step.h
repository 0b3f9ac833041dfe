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
std::vector<PassRows> passes_of(std::span<const MicroBatch> batches,
                                std::span<const Example> examples, const PassLimits& limits);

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
StepResult take_step(Learner& learner, Optimizer& optimizer, std::span<const PassRows> passes,
                     std::int64_t count, double rate, std::uint64_t seed);

/// The means over the trained tokens of all `examples`.
Score mean_score(Learner& learner, std::span<const Example> examples, const PassLimits& limits);

}  // namespace kbit::train
