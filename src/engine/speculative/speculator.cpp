#include "engine/speculative/speculator.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/error.h"

namespace kbit {

Speculator::Speculator(std::vector<std::unique_ptr<Drafter>> drafters, Clock clock)
    : clock_(clock ? std::move(clock) : [watch = Stopwatch()] { return watch.seconds(); }) {
  KBIT_CHECK(drafters.size() <= kMaxDrafters);
  for (std::unique_ptr<Drafter>& drafter : drafters) {
    // Prefill is compute-bound, and takes about this fraction of a decode step for each token.
    constexpr double kPrefillToken = 0.25;
    const double cost = drafter->relative_cost();
    Source& source = sources_.emplace_back();
    source.drafter = std::move(drafter);
    source.costs.fill({RelativeCost(cost), RelativeCost(kPrefillToken * cost)});
  }
  mean_time_.fill(1);
  mean_tokens_.fill(1);
  drafts_.reserve(kMaxDraftedSequences);
  asked_.reserve(kMaxDraftedSequences);
}

bool Speculator::Draft::is_open(int depth) const {
  constexpr double kLeastChance = 0.02;
  return size() == depth && depth < request.max_draft_tokens && chance(depth) > kLeastChance;
}

double Speculator::token_seconds() {
  // Against a rate that speculation has raised, each further token saves less.
  return times().plain() / sequences_ *
         std::min(1.0, mean_time_[sequences_] / mean_tokens_[sequences_]);
}

double Speculator::spare_seconds() {
  int remaining = 0;
  for (const Draft& draft : drafts_)
    remaining = std::max(remaining, draft.request.limit - draft.start);
  return balance_ + kAllowance * times().plain() * std::min(advance_steps_, remaining) -
         drafting_seconds_;
}

void Speculator::propose(std::span<const DraftRequest> requests, int sequences) {
  KBIT_CHECK(std::ssize(requests) <= sequences && sequences <= kMaxDraftedSequences);
  sequences_ = sequences;
  total_ = 0;
  max_total_ = std::min(times().max_draft_tokens(), kMaxVerifiedRows - sequences);
  drafting_seconds_ = 0;
  drafts_.clear();
  for (const DraftRequest& request : requests) {
    int& longest =
        drafts_.emplace_back(Draft{request, request.sequence->length()}).request.max_draft_tokens;
    longest = std::min({longest, kMaxDraftTokens, max_total_});
  }
  if (spare_seconds() > 0) {
    for (int depth = 0; total_ < max_total_ && extend(depth);) ++depth;
    trim();
  }
  verification_start_ = clock_();
}

bool Speculator::extend(int depth) {
  for (int index = 0; index < std::ssize(sources_); ++index) {
    asked_.clear();
    if (sources_[index].drafter->relative_cost() > 0) {
      choose_drafts(sources_[index], depth);
    } else {
      for (Draft& draft : drafts_) {
        if (draft.is_open(depth)) asked_.push_back(&draft);
      }
    }
    if (!asked_.empty()) ask(index, depth);
  }
  const int before = total_;
  for (Draft& draft : drafts_) {
    const double rate = std::exchange(draft.next_rate, 0);
    const TokenId token = std::exchange(draft.next, kNoToken);
    if (token == kNoToken) continue;
    draft.chances[depth] = draft.chance(depth) * rate;
    draft.request.sequence->tokens.push_back(token);
    ++draft.request.sequence->draft_tokens;
    ++total_;
  }
  return total_ > before;
}

void Speculator::choose_drafts(Source& source, int depth) {
  const double pass = source.costs[sequences_].pass.value() * times().plain();
  // Returns whether a pass pays if the drafter's tokens are accepted at this rate.
  const auto choose_at = [&](double rate) {
    asked_.clear();
    double gain = 0;
    int rows = total_;
    for (Draft& draft : drafts_) {
      if (!draft.is_open(depth) || draft.next_rate >= rate || rows == max_total_) continue;
      const double row = times().extra(rows + 1) - times().extra(rows);
      const double own = draft.chance(depth) * rate * token_seconds() - row;
      if (own <= 0) continue;
      asked_.push_back(&draft);
      gain += own;
      ++rows;
    }
    // A small budget goes into many short drafts, of which one is likely to be right.
    const double risk = pass + times().extra(rows) + (depth > 0 ? drafting_seconds_ : 0);
    return gain > pass && risk * (depth > 0 ? 4 : 1) < spare_seconds();
  };
  const double rate = source.rates.mean();
  const bool pays = choose_at(rate);
  const bool may_probe =
      depth == 0 && rate < AcceptanceRates::kPrior && source.idle_steps >= source.probe_interval;
  if (!pays && !(may_probe && choose_at(AcceptanceRates::kPrior))) return asked_.clear();
  std::erase_if(asked_, [&](const Draft* draft) { return !prepare(source, *draft, !pays); });
}

bool Speculator::prepare(Source& source, const Draft& draft, bool is_probe) {
  // Prefill may take this fraction of the time that the rest of the answer is expected to take.
  constexpr double kPrefillFraction = 0.15;
  constexpr double kMaxProbeTokens = 32;
  const DraftRequest& request = draft.request;
  const int generated = draft.start - request.sequence->prompt_length;
  const int expected = std::min(request.limit - draft.start, std::max(kHorizon, generated));
  const double plain = times().plain();
  // A third of the budget is left for finding out whether the drafter is any good.
  const double steps =
      std::min(spare_seconds() / plain * 2 / 3, kPrefillFraction * expected / sequences_);
  RelativeCost& cost = source.costs[sequences_].prefill_token;
  const double affordable =
      std::clamp<double>(steps / cost.value(), 0, is_probe ? kMaxProbeTokens : request.limit);

  const double start = clock_();
  const std::optional<int> tokens = source.drafter->prepare(request, static_cast<int>(affordable));
  const double seconds = clock_() - start;
  drafting_seconds_ += seconds;
  if (tokens.value_or(0) > 0) cost.record(seconds / plain / tokens.value_or(1));
  return tokens.has_value();
}

void Speculator::ask(int index, int depth) {
  Source& source = sources_[index];
  std::array<DraftRequest, kMaxDraftedSequences> requests;
  std::array<Proposal, kMaxDraftedSequences> proposals;
  const size_t count = asked_.size();
  std::ranges::transform(asked_, requests.begin(), &Draft::request);
  const double start = clock_();
  source.drafter->propose(std::span(requests).first(count), std::span(proposals).first(count));
  const double seconds = clock_() - start;
  drafting_seconds_ += seconds;

  bool has_proposed = false;
  for (size_t i = 0; i < count; ++i) {
    if (proposals[i].token == kNoToken) continue;
    has_proposed = true;
    // Where two drafters disagree, the cheaper one is nearly always wrong.
    Draft& draft = *asked_[i];
    draft.proposals[depth][index] = proposals[i];
    draft.next = proposals[i].token;
    draft.next_rate = source.rates.at(proposals[i].confidence);
  }
  if (!has_proposed) return;
  source.costs[sequences_].pass.record(seconds / times().plain());
  source.idle_steps = 0;
}

void Speculator::trim() {
  // Within a draft the chances fall, so the likeliest tokens of all are prefixes of their drafts.
  std::array<int, kMaxDraftedSequences> sizes{};
  std::array<int, kMaxDraftedSequences> best_sizes{};
  const double spare = spare_seconds();
  double expected = 0;
  double best_saving = 0;
  for (int total = 1; total <= std::min(total_, max_total_); ++total) {
    size_t likeliest = 0;
    double chance = -1;
    for (size_t i = 0; i < drafts_.size(); ++i) {
      if (sizes[i] == drafts_[i].size() || drafts_[i].chances[sizes[i]] <= chance) continue;
      likeliest = i;
      chance = drafts_[i].chances[sizes[i]];
    }
    ++sizes[likeliest];
    expected += chance;
    const double saving = expected * token_seconds() - times().extra(total);
    if (saving <= best_saving || (total > 1 && times().extra(total) > spare)) continue;
    best_saving = saving;
    best_sizes = sizes;
  }
  total_ = 0;
  for (size_t i = 0; i < drafts_.size(); ++i) {
    Sequence& sequence = *drafts_[i].request.sequence;
    sequence.draft_tokens = best_sizes[i];
    sequence.tokens.resize(drafts_[i].start + best_sizes[i]);
    total_ += best_sizes[i];
  }
}

void Speculator::record_proposals(const Draft& draft) {
  constexpr int kMaxProbeInterval = 256;
  // The last sampled token checks a proposal too, even one that was not verified.
  const auto sampled = std::span(draft.request.sequence->tokens).subspan(draft.start);
  for (size_t depth = 0; depth < std::min(sampled.size(), draft.proposals.size()); ++depth) {
    for (size_t index = 0; index < sources_.size(); ++index) {
      const Proposal& proposal = draft.proposals[depth][index];
      if (proposal.token == kNoToken) continue;
      Source& source = sources_[index];
      const bool is_right = proposal.token == sampled[depth];
      source.rates.record(proposal.confidence, is_right);
      source.probe_interval = is_right ? 1 : std::min(2 * source.probe_interval, kMaxProbeInterval);
    }
  }
}

void Speculator::commit() {
  times().record(total_, clock_() - verification_start_);
  int accepted = 0;
  for (const Draft& draft : drafts_) {
    const Sequence& sequence = *draft.request.sequence;
    accepted += std::max(0, sequence.length() - draft.start - 1);
    record_proposals(draft);
    for (const Source& source : sources_) source.drafter->commit(sequence);
  }
  for (Source& source : sources_) {
    source.idle_steps = std::min(source.idle_steps + 1, source.probe_interval);
    source.costs[sequences_].pass.decay();
    source.costs[sequences_].prefill_token.decay();
  }
  const double plain = times().plain();
  if (plain == 0) return;

  const double seconds = plain + times().extra(total_) + drafting_seconds_;
  const double tokens = 1 + static_cast<double>(accepted) / sequences_;
  constexpr double kWeight = 1.0 / 16;
  mean_time_[sequences_] += kWeight * (seconds / plain - mean_time_[sequences_]);
  mean_tokens_[sequences_] += kWeight * (tokens - mean_tokens_[sequences_]);
  // The savings are capped, so that one request's gains do not pay for long losses in the next.
  // The debt is too, so that a pause in a drafter's pass does not end speculation for good.
  constexpr double kMaxSavedSteps = 32;
  constexpr double kMaxOwedSteps = 8;
  balance_ = std::clamp(balance_ + (kAllowance + tokens) * plain - seconds, -kMaxOwedSteps * plain,
                        kMaxSavedSteps * plain);
  advance_steps_ = std::max(0, advance_steps_ - 1);
}

void Speculator::release(const Sequence& sequence) {
  for (const Source& source : sources_) source.drafter->release(sequence);
}

}  // namespace kbit
