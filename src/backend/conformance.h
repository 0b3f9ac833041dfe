// The conformance suite: any back end against the reference. `kbit doctor` runs its quick form.
#pragma once

#include <vector>

#include "backend/backend.h"
#include "kbit/doctor.h"

namespace kbit {

struct ConformanceReport {
  /// One for each kernel, with its worst case.
  std::vector<KernelCheck> checks;
  /// Of the bits that the back end returned. Equal between an instruction set and its twin, and at
  /// any number of threads.
  std::uint64_t digest = 0;
};

enum class Effort { quick, thorough };

ConformanceReport check_conformance(Backend& backend, Effort effort);

}  // namespace kbit
