#pragma once

#include <vector>

#include "backend/backend.h"
#include "kbit/doctor.h"

namespace kbit {

/// Runs a small NF4 Llama on `backend` and on the reference back end: prefill, decode steps (which
/// a GPU replays as a graph), a batch, and a LoRA training step. This finds faults between kernels,
/// in their order and in the reuse of memory, which the conformance suite cannot see.
std::vector<KernelCheck> check_model(Backend& backend);

}  // namespace kbit
