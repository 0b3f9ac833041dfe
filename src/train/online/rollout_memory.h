// Sizes the engine that samples rollouts. Its KV cache exists only between training passes, so it
// takes the place of their activations in the memory plan.
#pragma once

#include <cstdint>

#include "engine/engine.h"
#include "model/loading/plan.h"

namespace kbit::train {

struct RolloutNeeds {
  /// The longest prompt with its completion, in tokens.
  int context = 0;
  /// The most completions that one replica samples in a call, and how many share a prompt.
  int sequences = 0;
  int group_size = 1;
  /// The most copies of the adapter's values that the host holds at once.
  int policy_snapshots = 0;
};

struct RolloutMemory {
  EngineLimits limits{};
  std::uint64_t bytes = 0;
};

/// Returns an engine that never preempts a sequence, if that fits in `room`. Otherwise the engine
/// takes all of `room`, or more if even one sequence does not fit. Planning again with the result's
/// `bytes` as the room gives the same result.
RolloutMemory plan_rollout_memory(const LoadPlan& model, const Backend& backend,
                                  const RolloutNeeds& needs, std::uint64_t room);

}  // namespace kbit::train
