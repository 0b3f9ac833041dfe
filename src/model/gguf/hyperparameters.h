// The metadata keys that all of llama.cpp's architectures share: sizes, RoPE and sliding windows.
#pragma once

#include "model/gguf/layout.h"

namespace kbit {

/// Fills `layout.keys` from `layout.layers`, with the blocks' own keys among them, and puts RoPE's
/// tensors first. Throws if the architecture cannot run such layers.
void add_hyperparameters(GgufLayout& layout, const GgufKeys& block_keys);

}  // namespace kbit
