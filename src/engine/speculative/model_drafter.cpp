#include "engine/speculative/model_drafter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <utility>

#include "base/arithmetic.h"

namespace kbit {
namespace {

/// A draft's first pass also computes up to so many earlier tokens, such as the accepted ones.
constexpr int kMaxLag = kMaxDraftTokens + 1;
static_assert(kMaxDraftedSequences * (kMaxLag + kMaxDraftTokens) <= ModelDrafter::kBatchTokens);
/// A draft model needs at least this much context to be of use.
constexpr int kMinWindow = 16;
/// The logits are scanned in runs of this many, which the compiler vectorizes.
constexpr int kLogitRun = 32;

/// The probability of `token` in a softmax over `logit + temperature · Gumbel noise`, the scores of
/// which sampling takes the largest. It measures how far the target's logits may differ before
/// another token wins, and at temperature 0 it is the model's own probability.
float confidence_in(TokenId token, std::span<const float> logits, const SampleRequest& request) {
  // A token that is this far behind adds little to the softmax.
  constexpr float kMargin = 6;
  const double temperature = request.sampling.temperature;
  const std::uint64_t key = noise_key(request);
  const double best = logits[token] + temperature * gumbel(token_noise(key, token));
  const float least = logits[token] - kMargin;
  double total = 1;
  for (size_t first = 0; first < logits.size(); first += kLogitRun) {
    const float* run = &logits[first];
    int rivals = 0;
    for (int i = 0; i < kLogitRun; ++i) rivals += run[i] > least ? 1 : 0;
    for (int i = 0; i < kLogitRun && rivals > 0; ++i) {
      const auto id = static_cast<TokenId>(first + i);
      if (!(run[i] > least) || id == token) continue;
      double score = run[i] - best;
      if (temperature > 0) {
        // A bound on the noise spares most logarithms.
        const std::uint32_t noise = token_noise(key, id);
        if (score + temperature * (std::countl_zero(noise) + 1) * std::numbers::ln2 < -kMargin)
          continue;
        score += temperature * gumbel(noise);
      }
      // A higher score belongs to a token that a filter or a penalty has ruled out.
      if (score <= 0) total += std::exp(static_cast<float>(score));
      // Any confidence this low falls into the same bin.
      if (total > 32) return static_cast<float>(1 / total);
    }
  }
  return static_cast<float>(1 / total);
}

/// The length of a sequence without its draft tokens.
int certain_length(const Sequence& sequence) {
  return sequence.length() - sequence.draft_tokens;
}

}  // namespace

ModelDrafter::ModelDrafter(Backend& backend, std::unique_ptr<Decoder> decoder,
                           std::shared_ptr<const Adapter> adapter, const Settings& settings)
    : backend_(backend),
      decoder_(std::move(decoder)),
      adapter_(std::move(adapter)),
      settings_(settings),
      cache_(backend, decoder_->spec(), settings.format, settings.cache),
      cache_manager_(StateGroups(decoder_->spec().states()), settings.cache,
                     decoder_->spec().switch_length()),
      builder_(backend, kBatchTokens, kMaxDraftedSequences,
               static_cast<int>(divide_up(settings.context, kKvBlockTokens)),
               cache_manager_.groups()),
      logits_(round_up(std::max<int>(decoder_->spec().vocab_size, settings.target_vocab_size),
                       kLogitRun),
              -HUGE_VALF) {}

void ModelDrafter::follow(Mirror& mirror, const Sequence& target, int end) const {
  for (int i = mirror.length(); mirror.skipped + i < end; ++i) {
    // Any token can stand in for one that only the target has.
    const TokenId token = target.tokens[i == 0 ? 0 : mirror.skipped + i];
    mirror.tokens.push_back(token < decoder_->spec().vocab_size ? token : 0);
  }
}

void ModelDrafter::restart(Mirror& mirror, const DraftRequest& request, int skipped) {
  const Sequence& target = *request.sequence;
  cache_manager_.release(mirror);
  mirror.skipped = skipped;
  mirror.prompt_length = target.prompt_length;
  mirror.uses_prefix_cache = target.uses_prefix_cache && skipped == 0;
  mirror.cache_scope = target.cache_scope;
  const int longest = std::min(request.limit, settings_.context);
  mirror.tokens.clear();
  mirror.tokens.reserve(longest);
  follow(mirror, target, certain_length(target));
  cache_manager_.match_prefix(mirror);
  for (std::vector<BlockId>& table : mirror.block_tables)
    table.reserve(divide_up(longest, kKvBlockTokens));
}

std::optional<int> ModelDrafter::prepare(const DraftRequest& request, int max_tokens) {
  const Sequence& target = *request.sequence;
  if (target.length() > settings_.context) return {};
  Mirror& mirror = mirrors_[&target];
  if (mirror.reserved > 0) {
    if (target.length() - mirror.skipped > mirror.reserved) return {};
    return 0;
  }
  const int length = certain_length(target);
  if (mirror.tokens.empty()) restart(mirror, request, 0);
  follow(mirror, target, length);
  if (cache_manager_.is_stale(mirror)) restart(mirror, request, mirror.skipped);

  // A window grows at least fourfold, so that little is ever prefilled twice.
  if (mirror.skipped > mirror.length() && max_tokens >= std::min(length, 4 * mirror.length()))
    restart(mirror, request, 0);
  if (mirror.remaining() <= kMaxLag) return 0;
  if (mirror.remaining() > max_tokens) {
    if (max_tokens < kMinWindow) return {};
    restart(mirror, request, length - max_tokens);
  }
  const int tokens = prefill(mirror);
  if (mirror.remaining() > kMaxLag) return {};
  return tokens;
}

int ModelDrafter::prefill(Mirror& mirror) {
  if (!cache_manager_.can_prefill(mirror, kBatchTokens)) return 0;
  const int before = mirror.computed;
  while (mirror.remaining() > 1) {
    const int tokens = std::min(mirror.remaining() - 1, kBatchTokens);
    if (!cache_manager_.reserve(mirror, tokens)) break;
    builder_.add(mirror.tokens, mirror.computed, tokens, mirror.block_tables, 0);
    if (cache_manager_.has_slots())
      builder_.add_state(mirror.recurrent.slot, mirror.recurrent.saves);
    forward(tokens, 0);
    cache_manager_.commit(mirror, tokens);
  }
  // The caller times the prefill.
  backend_.wait();
  return mirror.computed - before;
}

bool ModelDrafter::reserve_draft(Mirror& mirror, const DraftRequest& request, int sequences) {
  // The last token of a draft never goes through the draft model.
  mirror.draft_tokens =
      std::min({request.max_draft_tokens - 1, cache_manager_.max_draft_tokens(mirror, sequences),
                settings_.context - mirror.length()});
  const bool has_room = mirror.draft_tokens >= request.sequence->draft_tokens &&
                        cache_manager_.reserve(mirror, mirror.remaining() + mirror.draft_tokens);
  mirror.certain = mirror.length();
  mirror.drafted = mirror.computed;
  mirror.reserved = has_room ? mirror.certain + mirror.draft_tokens : 0;
  mirror.draft_tokens = 0;
  return has_room;
}

void ModelDrafter::add_to_batch(Mirror& mirror) {
  const int first = std::exchange(mirror.drafted, mirror.length());
  builder_.add(mirror.tokens, first, mirror.length() - first, mirror.block_tables, 1);
  if (!cache_manager_.has_slots()) return;
  // The saves were reserved for the whole draft. Each pass makes its own, and starts from the last
  // one of the pass before.
  const std::vector<StateSave>& saves = mirror.recurrent.saves;
  const auto begin = std::ranges::upper_bound(saves, first, {}, &StateSave::length);
  const auto end = std::ranges::upper_bound(saves, mirror.length(), {}, &StateSave::length);
  builder_.add_state(first == mirror.computed ? mirror.recurrent.slot : (begin - 1)->slot,
                     {begin, end});
}

Tensor ModelDrafter::forward(int tokens, int outputs) {
  const AdapterSegment token_rows{adapter_.get(), 0, tokens};
  const AdapterSegment output_rows{adapter_.get(), 0, outputs};
  Batch batch = builder_.build();
  batch.adapters = {&token_rows, 1};
  if (outputs > 0) batch.output_adapters = {&output_rows, 1};
  const Tensor hidden = decoder_->forward(batch, cache_);
  return outputs > 0 ? decoder_->logits(hidden, batch.output_adapters) : Tensor();
}

void ModelDrafter::propose(std::span<const DraftRequest> requests, std::span<Proposal> proposals) {
  std::array<size_t, kMaxDraftedSequences> request_of_row{};
  int rows = 0;
  int tokens = 0;
  for (size_t i = 0; i < requests.size(); ++i) {
    const Sequence& target = *requests[i].sequence;
    Mirror& mirror = mirrors_.at(&target);
    proposals[i] = {};
    if (mirror.reserved == 0 &&
        !reserve_draft(mirror, requests[i], static_cast<int>(requests.size())))
      continue;
    follow(mirror, target, target.length());
    tokens += mirror.length() - mirror.drafted;
    add_to_batch(mirror);
    request_of_row[rows++] = i;
  }
  if (rows == 0) return;
  backend_.begin_step();
  const Tensor logits = forward(tokens, rows);
  for (int row = 0; row < rows; ++row)
    proposals[request_of_row[row]] = sample(requests[request_of_row[row]], logits.slice(row, 1));
}

Proposal ModelDrafter::sample(const DraftRequest& request, const Tensor& logits) {
  SampleRequest row{request.sampling, request.sequence->tokens};
  backend_.read(logits, logits_.data());
  if (edit_logits(request, row.sampling)) backend_.write(logits, logits_.data());
  TokenId token = kNoToken;
  backend_.read(backend_.sample(logits, {&row, 1}), &token);
  if (token == kNoToken || token >= settings_.target_vocab_size) return {};
  return {token, confidence_in(token, logits_, row)};
}

bool ModelDrafter::edit_logits(const DraftRequest& request, SamplingParams& sampling) {
  const Sequence& target = *request.sequence;
  // The device's sampler would penalize a token that only the target has out of bounds.
  const bool has_own_tokens = settings_.target_vocab_size > decoder_->spec().vocab_size;
  const bool adjusts = (request.adjustments != nullptr && request.adjustments->any()) ||
                       (sampling.repetition_penalty != 1 && has_own_tokens);
  if (adjusts) {
    const Adjustments none;
    adjust_logits(logits_, request.adjustments != nullptr ? *request.adjustments : none,
                  std::exchange(sampling.repetition_penalty, 1), target.tokens,
                  target.prompt_length);
  }
  if (request.matcher == nullptr) return adjusts;
  draft_bytes_.clear();
  for (const TokenId token : std::span(target.tokens).last(target.draft_tokens)) {
    if (token < request.trie->size()) draft_bytes_ += request.trie->bytes_of(token);
  }
  mask_logits(logits_, request.matcher->allowed_tokens(*request.trie, draft_bytes_));
  return true;
}

void ModelDrafter::commit(const Sequence& sequence) {
  const auto found = mirrors_.find(&sequence);
  if (found == mirrors_.end() || std::exchange(found->second.reserved, 0) == 0) return;
  Mirror& mirror = found->second;
  // All sampled tokens but the last were accepted draft tokens. The last is left to compute, for
  // its logits.
  const int kept =
      std::clamp(sequence.length() - 1 - mirror.skipped, mirror.certain, mirror.drafted);
  mirror.tokens.resize(kept);
  cache_manager_.commit(mirror, kept - mirror.computed);
}

void ModelDrafter::release(const Sequence& sequence) {
  const auto found = mirrors_.find(&sequence);
  if (found == mirrors_.end()) return;
  cache_manager_.release(found->second);
  mirrors_.erase(found);
}

}  // namespace kbit
