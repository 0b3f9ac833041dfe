// The config and the tensors of a checkpoint, which is a folder of files or a GGUF file.
#pragma once

#include "formats/repository.h"
#include "model/config.h"
#include "model/formats/tensor_claims.h"

namespace kbit {

/// config.json, or the config that a GGUF file's metadata amounts to.
Config read_model_config(const Repository& repository);
/// Fetches the weight files, and lists their tensors under transformers' names.
TensorIndex read_model_tensors(const Repository& repository);

}  // namespace kbit
