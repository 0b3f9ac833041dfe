#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/prepend_scheme.h"

namespace kbit::text {

/// Reads a SentencePiece model. `prepend_scheme` says where its dummy prefix goes, if it has one.
/// Throws an Error if the model is malformed, or is not plain BPE.
Pipeline read_sentencepiece(std::string_view content, PrependScheme prepend_scheme);

/// Returns SentencePiece's merges among the tokens that pass `is_text`. The highest score merges
/// first, and equal scores share a rank. No score may be NaN.
std::vector<Bpe::Merge> merges_by_score(const Vocabulary& vocabulary, std::span<const float> scores,
                                        const std::function<bool(TokenId)>& is_text);

}  // namespace kbit::text
