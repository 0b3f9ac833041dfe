// llama.cpp's quantization mixes, such as Q4_K_M, which give some tensors more bits than others.
#pragma once

#include <string_view>
#include <vector>

#include "formats/gguf/types.h"
#include "model/gguf/layout.h"

namespace kbit {

struct GgufFileType {
  /// Throws if there is no such type.
  static const GgufFileType& named(std::string_view name);

  bool is_quantized() const { return gguf::block_size(usual) > 1; }
  /// The type of each of the layout's tensors, as llama-quantize chooses it.
  std::vector<gguf::Type> types_of(const GgufLayout& layout) const;

  std::string_view name;
  /// The value of `general.file_type`.
  int number;
  gguf::Type usual;
};

}  // namespace kbit
