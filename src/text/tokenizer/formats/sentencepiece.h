#pragma once

#include <string_view>

#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/prepend_scheme.h"

namespace kbit::text {

/// Reads a SentencePiece model. `prepend_scheme` says where its dummy prefix goes, if it has one.
/// Throws an Error if the model is malformed, or is not plain BPE.
Pipeline read_sentencepiece(std::string_view content, PrependScheme prepend_scheme);

}  // namespace kbit::text
