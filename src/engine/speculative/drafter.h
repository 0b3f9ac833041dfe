// What proposes the draft tokens of speculative decoding.
#pragma once

#include <optional>
#include <span>

#include "backend/sampling.h"
#include "engine/grammar/matcher.h"
#include "engine/logits.h"
#include "engine/sequence.h"

namespace kbit {

/// The most draft tokens that a step verifies for one sequence.
inline constexpr int kMaxDraftTokens = 11;
/// The most rows in a step with draft tokens. A larger step is compute-bound, so a draft token
/// would cost as much as it can save.
inline constexpr int kMaxVerifiedRows = 16;
inline constexpr int kMaxDraftedSequences = kMaxVerifiedRows / 2;

/// A decoding sequence in one step, and how the target model chooses its tokens.
struct DraftRequest {
  /// Its last `draft_tokens` tokens are the draft so far.
  Sequence* sequence = nullptr;
  /// The longest draft that this step can verify.
  int max_draft_tokens = 0;
  /// The length at which the sequence ends.
  int limit = 0;
  SamplingParams sampling;
  /// May be null.
  const Adjustments* adjustments = nullptr;
  /// Null without a grammar. It has consumed the tokens before the draft.
  grammar::Matcher* matcher = nullptr;
  const grammar::TokenTrie* trie = nullptr;
};

/// A guess at a sequence's next token.
struct Proposal {
  /// kNoToken if the drafter has no guess.
  TokenId token = kNoToken;
  /// From 0 to 1. It need only rise with the probability of acceptance: AcceptanceRates calibrates
  /// it.
  float confidence = 0;
};

/// In each step, `prepare` precedes every `propose` for a sequence, and `commit` follows the
/// verification. Another drafter may add tokens to the same draft in between. A drafter cannot
/// change the output, only the speed.
class Drafter {
 public:
  virtual ~Drafter() = default;

  /// An estimate of the time of `propose`, as a fraction of the target's step. 0 means negligible.
  virtual double relative_cost() const { return 0; }
  /// Catches up on the sequence by prefilling at most `max_tokens`, and returns how many it
  /// prefilled. Returns nothing if the drafter cannot propose for the sequence now.
  virtual std::optional<int> prepare(const DraftRequest& /*request*/, int /*max_tokens*/) {
    return 0;
  }
  /// Proposes one more token for each request.
  virtual void propose(std::span<const DraftRequest> requests, std::span<Proposal> proposals) = 0;
  /// Undoes the rejected draft tokens. The sequence now ends with the tokens that were sampled.
  virtual void commit(const Sequence& /*sequence*/) {}
  /// Forgets a sequence that has ended or was cancelled, at any point of a step.
  virtual void release(const Sequence& /*sequence*/) {}
};

}  // namespace kbit
