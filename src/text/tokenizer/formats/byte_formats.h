// Reads tiktoken files and merges.txt, which hold a byte-level BPE model but no pipeline.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/tokenizer/bpe.h"
#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/prepend_scheme.h"

namespace kbit::text {

/// Returns nothing if `text` has a character outside the alphabet.
std::optional<std::string> decode_base64(std::string_view text);

/// Returns tiktoken's model, in which a merge's rank is the id of the token that it makes. Throws
/// if some byte has no token.
Bpe tiktoken_bpe(Vocabulary vocabulary);

/// Each line is a token in base64 and its rank, which is also its id.
Bpe read_tiktoken(std::string_view content);

/// Each line of merges.txt is two tokens of `vocabulary`, with a space between them.
Bpe read_merges_txt(std::string_view content, Vocabulary vocabulary);

/// Returns the pipeline that splits a text by a regular expression, and merges the pieces' bytes.
Pipeline byte_level_pipeline(Bpe bpe, std::string_view split_pattern,
                             PrependScheme prepend_scheme = PrependScheme::none);

}  // namespace kbit::text
