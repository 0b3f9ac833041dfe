// Reads tiktoken files and merges.txt, which hold a byte-level BPE model but no pipeline.
#pragma once

#include <string_view>

#include "text/tokenizer/bpe.h"

namespace kbit::text {

/// Each line is a token in base64 and its rank, which is also its id.
Bpe read_tiktoken(std::string_view content);

/// Each line of merges.txt is two tokens of `vocabulary`, with a space between them.
Bpe read_merges_txt(std::string_view content, Vocabulary vocabulary);

}  // namespace kbit::text
