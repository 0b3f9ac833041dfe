// The quantized matrices of a GGUF model. model/gguf/model_file.h finds them in the file.
#pragma once

#include <memory>
#include <string>

#include "formats/gguf/reader.h"
#include "model/formats/checkpoint_format.h"

namespace kbit {

/// llama.cpp's name for the file's mix of types, such as "Q4_K_M" or "F16".
std::string gguf_type_name(const gguf::Reader& file);
/// Null if all of the file's tensors have float types.
std::shared_ptr<const CheckpointFormat> read_gguf_format(const gguf::Reader& file);

}  // namespace kbit
