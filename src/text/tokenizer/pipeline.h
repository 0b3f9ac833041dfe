#pragma once

#include <optional>
#include <vector>

#include "kbit/tokenizer.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pre_tokenizer.h"

namespace kbit::text {

/// The stages of a tokenizer, in the order that text passes them. Each file format has a reader
/// that fills one.
struct Pipeline {
  AddedTokens added_tokens;
  std::vector<Normalizer> normalizers;
  /// Tokens of the vocabulary that are matched whole in the normalized text, and never merge.
  std::vector<TokenId> whole_ids;
  std::vector<PreTokenizer> pre_tokenizers;
  Bpe bpe;
  /// The ids that `add_special_tokens` puts before and after a text.
  std::vector<TokenId> start_ids;
  std::vector<TokenId> end_ids;
  DetokenizerRules detokenizer_rules;
  /// Tokens of the vocabulary that are special without being added tokens.
  std::vector<TokenId> special_ids;
  std::optional<TokenId> eos_id;
  std::optional<TokenId> pad_id;
  std::vector<TokenId> stop_ids;
};

}  // namespace kbit::text
