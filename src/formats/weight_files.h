#pragma once

#include <map>
#include <string>

#include "formats/repository.h"
#include "formats/safetensors.h"

namespace kbit {

/// Every tensor of a checkpoint by name, from `model.safetensors` or from the shards that
/// `model.safetensors.index.json` lists. Files are fetched and mapped, but only headers are read.
std::map<std::string, StoredTensor> read_weights(const Repository& repository);

}  // namespace kbit
