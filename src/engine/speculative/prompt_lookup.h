#pragma once

#include <span>

#include "engine/speculative/drafter.h"

namespace kbit {

/// N-gram speculative decoding (prompt lookup): it proposes the token that followed the latest of
/// the longest earlier occurrences of the sequence's last tokens. A longer match is more confident.
class PromptLookup final : public Drafter {
 public:
  void propose(std::span<const DraftRequest> requests, std::span<Proposal> proposals) override;
};

}  // namespace kbit
