// Fits training into a memory budget, before anything is loaded.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "kbit/train.h"
#include "model/loading/plan.h"
#include "runtime/micro_batch_runner.h"

namespace kbit::train {

struct MemoryNeeds {
  // In bytes.
  std::uint64_t data = 0;
  /// The cache in which sample answers are made.
  std::uint64_t answering = 0;
  std::uint64_t adapter = 0;
  std::uint64_t optimizer = 0;
  AdapterShape shape;
  /// The largest micro-batch.
  int tokens = 0;
  int rows = 0;
  /// A pass can be no smaller.
  int longest_row = 0;
  /// Unset leaves it to the plan.
  std::optional<int> recomputed_layers;
};

/// Recomputes as few layers as the budget allows, and splits micro-batches only if that is not
/// enough. If nothing fits, it gives the smallest plan.
TrainingMemory plan_training_memory(const LoadPlan& model, const Backend& backend,
                                    const MemoryNeeds& needs, const Choice<std::uint64_t>& budget);

/// "1.2 GB of 15 GB (the memory available now): weights ..."
std::string describe(const TrainingMemory& memory);

}  // namespace kbit::train
