#pragma once

#include <map>
#include <string>

#include "formats/repository.h"
#include "formats/safetensors.h"

namespace kbit {

/// Every tensor of a checkpoint by name, from the first that exists of `model.safetensors`, its
/// index of shards, `pytorch_model.bin`, and its index. Files are fetched and mapped; only headers
/// are read, and any non-contiguous tensors of a PyTorch file.
std::map<std::string, StoredTensor> read_weights(const Repository& repository);

/// Whether the model is a GGUF file, or has a file that `read_weights` would start from.
bool has_weights(const Repository& repository);

/// Whether `read_weights` would download no weights.
bool weights_are_local(const Repository& repository);

}  // namespace kbit
