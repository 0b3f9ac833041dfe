#pragma once

#include <string_view>

#include "text/pipeline.h"
#include "text/prefixed.h"

namespace kbit::text {

/// Reads a model of the SentencePiece library. `prefixed` says where its dummy prefix goes, if it
/// has one. Throws an Error if it is malformed, or more than plain BPE.
Pipeline read_sentencepiece(std::string_view content, Prefixed prefixed);

}  // namespace kbit::text
