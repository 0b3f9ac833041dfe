#include "engine/speculative/prompt_lookup.h"

#include <algorithm>

namespace kbit {
namespace {

Proposal look_up_ngram(std::span<const TokenId> tokens) {
  // Longer matches count as this long.
  constexpr int kMaxNgram = 12;
  const auto size = static_cast<int>(tokens.size());
  int matched = 0;
  TokenId next = kNoToken;
  for (int end = size - 1; end > matched && matched < kMaxNgram; --end) {
    const int longest = std::min(end, kMaxNgram);
    int length = 0;
    while (length < longest && tokens[end - 1 - length] == tokens[size - 1 - length]) ++length;
    if (length <= matched) continue;
    matched = length;
    next = tokens[end];
  }
  return {next, static_cast<float>(matched) / static_cast<float>(matched + 3)};
}

}  // namespace

void PromptLookup::propose(std::span<const DraftRequest> requests, std::span<Proposal> proposals) {
  for (size_t i = 0; i < requests.size(); ++i)
    proposals[i] = look_up_ngram(requests[i].sequence->tokens);
}

}  // namespace kbit
