#pragma once

#include <optional>
#include <string_view>

#include "text/tokenizer/pipeline.h"

namespace kbit {

/// llama.cpp knows ways of splitting a text by name. This finds the one that splits as `pipeline`
/// does, by trying them on a text where they all differ.
std::optional<std::string_view> pre_tokenizer_name(const text::Pipeline& pipeline);

}  // namespace kbit
