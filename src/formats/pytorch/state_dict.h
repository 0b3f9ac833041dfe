// The files that torch.save makes of a dictionary of tensors, such as `pytorch_model.bin`.
#pragma once

#include <vector>

#include "formats/safetensors.h"

namespace kbit::pytorch {

/// Maps a file and reads it as data, executing nothing. The tensors are in the dictionary's order.
/// Contiguous ones are views into the mapping, and may overlap; others are copied into memory.
/// A string among them becomes a uint8 tensor of its text.
std::vector<StoredTensor> read_state_dict(const fs::path& path);

}  // namespace kbit::pytorch
