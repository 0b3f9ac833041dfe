#pragma once

#include "nn/batch.h"

namespace kbit {

/// The layout of only the batch's output rows, for attention over a KV cache that already holds all
/// of its tokens. Each run of consecutive outputs counts as a sequence, in every KV group. This
/// reads the batch back from its device.
BatchLayout layout_of_outputs(const Batch& batch);

}  // namespace kbit
