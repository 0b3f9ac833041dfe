// Dividing a model between a GPU's memory and the host's.
#pragma once

#include <cstdint>
#include <optional>

#include "kbit/doctor.h"

namespace kbit {

/// Each field is the command-line option of the same name. They have no effect on a CPU.
struct PlacementOptions {
  /// The matrices of so many layers, from the first, are on the GPU, and those of the others in
  /// host memory. -1 keeps on the GPU as much as fits.
  int gpu_layers = -1;
  /// Keeps the routed experts of all layers, or of the first so many, in host memory.
  bool cpu_moe = false;
  std::optional<int> n_cpu_moe;
  /// The host's budget in bytes, while `max_memory` is the GPU's. 0 means all that is available.
  std::uint64_t max_host_memory = 0;
  /// Unless 0, plans are for a GPU of so many bytes that need not be present, and nothing can run.
  std::uint64_t assume_gpu_memory = 0;
};

/// Which matrices a GPU leaves in host memory.
struct Placement {
  /// All those of the last so many layers.
  int cpu_layers = 0;
  /// The routed experts of the first so many layers.
  int cpu_moe_layers = 0;

  bool is_split() const { return cpu_layers != 0 || cpu_moe_layers != 0; }
};

/// The host memory that a run on a GPU takes, in bytes.
struct HostMemory {
  std::uint64_t weights = 0;
  /// In training, the inputs that checkpointed layers have moved there.
  std::uint64_t activations = 0;
  /// The peak of the whole process. It is 0 on a CPU, where there is only one budget.
  std::uint64_t total = 0;
  Choice<std::uint64_t> budget;

  /// The budget binds only a run that has moved something to the host.
  bool fits() const { return weights + activations == 0 || total <= budget.value; }
};

}  // namespace kbit
