// N-gram speculative decoding (prompt lookup): the draft is whatever followed an earlier occurrence
// of the sequence's last tokens.
#pragma once

#include <array>
#include <span>

#include "kbit/tokenizer.h"

namespace kbit {

inline constexpr int kMaxDraftTokens = 11;
/// Longer matches count as this long.
inline constexpr int kMaxNgram = 12;

struct Draft {
  /// The length of the n-gram that matched. 0 means that there is no draft.
  int matched = 0;
  std::array<TokenId, kMaxDraftTokens> tokens{};
};

/// Drafts from the latest of the longest matches. A draft that runs into the end of `tokens` wraps
/// around, which continues a repetition.
Draft look_up_ngram(std::span<const TokenId> tokens);

}  // namespace kbit
