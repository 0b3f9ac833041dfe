#pragma once

#include <optional>
#include <string_view>

#include "text/tokenizer/pipeline.h"

namespace kbit {

/// Finds the llama.cpp pre-tokenizer (`tokenizer.ggml.pre`) that splits as `pipeline` does, by
/// trying each on a text where they all differ.
std::optional<std::string_view> pre_tokenizer_name(const text::Pipeline& pipeline);

}  // namespace kbit
