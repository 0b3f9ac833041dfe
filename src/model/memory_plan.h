#pragma once

#include <cstdint>

#include "kbit/doctor.h"
#include "model/plan.h"

namespace kbit {

/// How a memory budget is spent, decided before anything is loaded.
struct MemoryPlan {
  /// Resident weights.
  std::uint64_t weight_bytes = 0;
  /// The longest sequence. It is less than the model's own if no more fits.
  int context = 0;
  /// At least enough for one sequence of that length.
  int cache_pages = 0;
};

/// The bytes that a module keeps resident on `backend`.
std::uint64_t resident_bytes(const LoadPlan& plan, const ModulePlan& module,
                             const Backend& backend);

/// Throws if the model, or the context that `options` ask for, cannot fit.
MemoryPlan plan_memory(const LoadPlan& plan, const Backend& backend, const LoadOptions& options,
                       const Choice<std::uint64_t>& budget);

}  // namespace kbit
