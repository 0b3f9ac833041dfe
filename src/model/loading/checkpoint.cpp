#include "model/loading/checkpoint.h"

#include "formats/weight_files.h"
#include "model/gguf/model_file.h"

namespace kbit {

Config read_model_config(const Repository& repository) {
  return repository.is_gguf() ? read_gguf_config(repository.gguf())
                              : Config::read(repository.require("config.json"));
}

TensorIndex read_model_tensors(const Repository& repository) {
  return repository.is_gguf() ? GgufModelFile(repository.gguf()).tensors()
                              : read_weights(repository);
}

}  // namespace kbit
