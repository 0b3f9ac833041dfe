// The conformance suite: any back end against the reference. `kbit doctor` runs its quick form.
#pragma once

#include <vector>

#include "backend/backend.h"
#include "kbit/doctor.h"

namespace kbit {

struct ConformanceReport {
  /// Each kernel's worst error, and for those that quantize also its bias.
  std::vector<KernelCheck> checks;
  /// A hash of the bits that the back end returned. It is the same for an instruction set and its
  /// scalar emulation, and at any number of threads.
  std::uint64_t digest = 0;
};

enum class Effort { quick, thorough };

ConformanceReport check_conformance(Backend& backend, Effort effort);

}  // namespace kbit
