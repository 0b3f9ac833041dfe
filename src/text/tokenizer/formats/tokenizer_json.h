#pragma once

#include <string>
#include <string_view>

#include "base/json.h"
#include "text/tokenizer/pipeline.h"

namespace kbit::text {

/// Reads the file format of the `tokenizers` library. Throws an Error if `json` is malformed or
/// uses a component that is not implemented.
Pipeline read_tokenizer_json(std::string_view json);

/// Works like `read_tokenizer_json`, for an object that has no model and no added tokens.
Pipeline read_tokenizer_steps(std::string_view json);
/// Completes such an object with the model and the added tokens of `pipeline`.
std::string format_tokenizer_json(Json steps, const Pipeline& pipeline);

/// Reads an object of tokens and their ids.
Vocabulary read_vocab_json(std::string_view json);

}  // namespace kbit::text
