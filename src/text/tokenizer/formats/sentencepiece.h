#pragma once

#include <string_view>

#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/prepend_scheme.h"

namespace kbit::text {

/// Reads a model of the SentencePiece library. `prepend_scheme` says where its dummy prefix goes,
/// if it has one. Throws an Error if it is malformed, or more than plain BPE.
Pipeline read_sentencepiece(std::string_view content, PrependScheme prepend_scheme);

}  // namespace kbit::text
