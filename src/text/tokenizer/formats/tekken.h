// Reads Mistral's tekken.json: a byte-level BPE model in tiktoken's form, whose ids come after
// those of the special tokens.
#pragma once

#include <string>
#include <string_view>

#include "text/tokenizer/pipeline.h"

namespace kbit::text {

inline constexpr const char* kTekkenFile = "tekken.json";

/// Throws an Error if `json` is malformed.
Pipeline read_tekken(std::string_view json);

/// Returns a chat template for the format that the file's version stands for, or an empty string if
/// the version is not known.
std::string tekken_chat_template(std::string_view json);

}  // namespace kbit::text
