#pragma once

#include <string_view>

#include "text/pipeline.h"

namespace kbit::text {

/// Reads the file format of the `tokenizers` library. Throws an Error that gives `name`, if
/// `json` is malformed or uses a component that is not implemented.
Pipeline read_tokenizer_json(std::string_view json, std::string_view name);

}  // namespace kbit::text
