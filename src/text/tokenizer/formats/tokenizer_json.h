#pragma once

#include <string_view>

#include "text/tokenizer/pipeline.h"

namespace kbit::text {

/// Reads the file format of the `tokenizers` library. Throws an Error if `json` is malformed or
/// uses a component that is not implemented.
Pipeline read_tokenizer_json(std::string_view json);

/// Reads an object of tokens and their ids.
Vocabulary read_vocab_json(std::string_view json);

}  // namespace kbit::text
