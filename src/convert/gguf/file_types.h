// llama.cpp's quantization mixes, such as Q4_K_M, which give some tensors more bits than others.
#pragma once

#include <string_view>

#include "formats/gguf/types.h"
#include "nn/spec.h"

namespace kbit {

struct GgufFileType {
  /// Throws if there is no such type.
  static const GgufFileType& named(std::string_view name);

  bool is_quantized() const { return gguf::block_size(usual) > 1; }
  /// The type of a module's weight. `is_head` also holds for an embedding that serves as the head.
  gguf::Type type_of(const ModuleSpec& module, const DecoderSpec& spec, bool is_head) const;

  std::string_view name;
  /// The value of `general.file_type`.
  int number;
  gguf::Type usual;
};

}  // namespace kbit
