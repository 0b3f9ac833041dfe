#include "engine/speculative/prompt_lookup.h"

#include <algorithm>

namespace kbit {

Draft look_up_ngram(std::span<const TokenId> tokens) {
  const auto size = static_cast<int>(tokens.size());
  Draft found;
  int start = 0;
  for (int end = size - 1; end > found.matched && found.matched < kMaxNgram; --end) {
    const int longest = std::min(end, kMaxNgram);
    int length = 0;
    while (length < longest && tokens[end - 1 - length] == tokens[size - 1 - length]) ++length;
    if (length <= found.matched) continue;
    found.matched = length;
    start = end;
  }
  for (int i = 0; i < kMaxDraftTokens && found.matched > 0; ++i)
    found.tokens[i] = tokens[start + i % (size - start)];
  return found;
}

}  // namespace kbit
