// The policy of speculative decoding: which drafter to ask, and how many draft tokens to verify.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "engine/speculative/drafter.h"
#include "engine/speculative/estimates.h"

namespace kbit {

/// Grows each draft one token at a time, while that is expected to save time. If p is the
/// probability that the draft so far is accepted, a drafter is asked for another token when
///
///   p · its acceptance rate · seconds per token  >  its pass + one more row in the target's step
///
/// All these are measured as it runs. Whatever the estimates say, a budget keeps the total loss
/// against plain decoding under kAllowance of the decode time, the drafters' prefill included. The
/// allowance of the first kHorizon steps is an advance, so that a first answer gains too.
class Speculator {
 public:
  static constexpr double kAllowance = 0.025;
  /// The number of tokens that an answer is assumed to have, until it is longer.
  static constexpr int kHorizon = 128;

  /// Gives the time in seconds since any fixed moment.
  using Clock = std::function<double()>;

  /// The cheapest drafter comes first. An empty `clock` means the real one.
  explicit Speculator(std::vector<std::unique_ptr<Drafter>> drafters, Clock clock = {});

  /// Starts a decode step of so many `sequences`, at most kMaxDraftedSequences, and appends draft
  /// tokens to those of the `requests`.
  void propose(std::span<const DraftRequest> requests, int sequences);
  /// Ends the step, once each draft has been replaced by the tokens that were sampled.
  void commit();
  void release(const Sequence& sequence);

 private:
  static constexpr int kMaxDrafters = 2;

  /// A drafter, and what is known of it.
  struct Source {
    struct Costs {
      RelativeCost pass;
      RelativeCost prefill_token;
    };

    std::unique_ptr<Drafter> drafter;
    AcceptanceRates rates;
    /// Indexed by the batch size.
    std::array<Costs, kMaxDraftedSequences + 1> costs;
    /// A drafter that does not pay is probed after so many steps without a pass.
    int probe_interval = 1;
    int idle_steps = 0;
  };

  /// One sequence's draft in this step.
  struct Draft {
    int size() const { return request.sequence->draft_tokens; }
    /// The probability that the first `tokens` are all accepted.
    double chance(int tokens) const { return tokens == 0 ? 1 : chances[tokens - 1]; }
    /// Whether a token may be added at this depth.
    bool is_open(int depth) const;

    DraftRequest request;
    /// The sequence's length without the draft.
    int start = 0;
    std::array<double, kMaxDraftTokens> chances{};
    /// [depth][drafter]
    std::array<std::array<Proposal, kMaxDrafters>, kMaxDraftTokens> proposals{};
    /// The best token so far for the current depth, and its acceptance rate.
    TokenId next = kNoToken;
    double next_rate = 0;
  };

  /// Adds a token to the drafts that have `depth` tokens. False if none got one.
  bool extend(int depth);
  /// Sets `asked_` to the drafts for which a drafter with a cost is worth asking, and has it catch
  /// up on them.
  void choose_drafts(Source& source, int depth);
  bool prepare(Source& source, const Draft& draft, bool is_probe);
  void ask(int index, int depth);
  /// Drops the least likely tokens, down to the total that saves the most time.
  void trim();
  void record_proposals(const Draft& draft);

  StepTimes& times() { return times_[sequences_]; }
  /// The time that an accepted token saves.
  double token_seconds();
  /// The time that this step may still risk.
  double spare_seconds();

  std::vector<Source> sources_;
  Clock clock_;
  /// Indexed by the batch size. The last two are running means of a step's time, in plain steps,
  /// and of its tokens per sequence.
  std::array<StepTimes, kMaxDraftedSequences + 1> times_{};
  std::array<double, kMaxDraftedSequences + 1> mean_time_{};
  std::array<double, kMaxDraftedSequences + 1> mean_tokens_{};
  /// The allowance and the savings so far, less the losses, in seconds.
  double balance_ = 0;
  /// The steps whose allowance may still be spent in advance.
  int advance_steps_ = kHorizon;

  // These describe the current step. They are kept, so that a step allocates nothing.
  int sequences_ = 0;
  int total_ = 0;
  int max_total_ = 0;
  double drafting_seconds_ = 0;
  double verification_start_ = 0;
  std::vector<Draft> drafts_;
  std::vector<Draft*> asked_;
};

}  // namespace kbit
