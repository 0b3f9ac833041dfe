#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/cache_manager.h"
#include "engine/grammar/matcher.h"
#include "engine/logits.h"
#include "engine/scheduler.h"
#include "engine/speculative/speculator.h"
#include "engine/thinking_budget.h"
#include "nn/decoder.h"
#include "nn/decoder_cache.h"
#include "nn/pooling.h"
#include "text/output/stop_strings.h"
#include "text/output/stream_detokenizer.h"

namespace kbit {

/// An adapter that requests can choose, made ready by Decoder::prepare.
struct EngineAdapter {
  /// Reads all of the adapter's values, to hash them.
  explicit EngineAdapter(std::shared_ptr<const Adapter> whole);
  /// For an engine that serves no other adapter, and ends before this one's values change.
  EngineAdapter(std::shared_ptr<const Adapter> only, std::uint64_t any_key)
      : modules(std::move(only)), key(any_key) {}

  std::shared_ptr<const Adapter> modules;
  /// A hash of the adapter's values, which keys its entries in the prefix cache. Never 0.
  std::uint64_t key;
};

struct Request {
  std::vector<TokenId> prompt;
  /// The most tokens to generate, unless the context ends sooner. 0 only prefills the prompt.
  int max_tokens = 0;
  /// So many tokens come before any end token, and no stop string ends within them. A grammar that
  /// is complete still ends the sequence.
  int min_tokens = 0;
  SamplingParams sampling;
  std::vector<TokenId> end_ids;
  /// Without a tokenizer, events have ids but no text.
  std::shared_ptr<const text::Tokenizer> tokenizer;
  std::vector<std::string> stop;
  bool use_prefix_cache = true;
  /// Each value has a prefix cache of its own, so that no request learns of another scope's
  /// prompts.
  std::uint64_t cache_scope = 0;
  bool use_speculation = true;
  /// Receives the hidden states of the whole prompt, chunk by chunk, with the position of each
  /// chunk's first row. Such a request generates nothing.
  std::function<void(int position, const Tensor& hidden)> on_hidden;
  /// If set, the request generates nothing, and its only event has the pooled prompt.
  std::optional<Pooling> pooling;

  /// Null means the base model.
  std::shared_ptr<const EngineAdapter> adapter;
  Adjustments adjustments;
  /// If set, decoding is constrained to the texts of this grammar. That needs the `trie`.
  std::shared_ptr<const grammar::Grammar> grammar;
  std::shared_ptr<const grammar::TokenTrie> trie;
  /// If set, it limits the reasoning. That needs the `tokenizer`.
  std::shared_ptr<const ThinkingBudget> thinking_budget;
  /// If set, each token comes with its log-probability and this many top log-probabilities.
  std::optional<int> logprobs;
  /// Whether the prompt's tokens after the first get `logprobs` too.
  bool scores_prompt = false;
  /// The text omits special tokens, except the `shown_ids`, whose positions events also report.
  bool skip_special_tokens = true;
  std::vector<TokenId> shown_ids;
};

using RequestId = std::uint64_t;

enum class Finish {
  none,
  /// An end token, a stop string, the end of the grammar, or the end of a pooled prompt.
  stop,
  /// `max_tokens` or the context.
  length,
  /// The logits or the pooled values were not finite.
  failed,
};

/// A request's next token, or its end. A step may bring several for one request.
struct Event {
  RequestId request;
  /// kNoToken if the request ended without one.
  TokenId token;
  /// Valid UTF-8 that can no longer be part of a stop string. May be empty.
  std::string text;
  Finish finish;
  /// How many of the prompt's tokens came from the prefix cache.
  int cached_tokens = 0;
  std::optional<TokenLogprobs> logprobs;
  /// Set only in a request's first event.
  std::vector<TokenLogprobs> prompt_logprobs;
  /// If the token is among the `shown_ids`, where it lies in the answer's whole text. A stop string
  /// may hold that part back for a later event.
  std::optional<text::ByteRange> shown;
  /// The index of the stop string that ended the request, if one did.
  std::optional<size_t> stop_string;
  /// In a request's last event of a step: how many draft tokens that step verified and accepted.
  int draft_tokens = 0;
  int accepted_tokens = 0;
  /// See Engine::report_sampling_logprobs.
  float sampling_logprob = 0;
  /// See Request::pooling.
  std::vector<float> pooled;
};

struct EngineLimits {
  /// The longest sequence, which must fit the KV cache.
  int context;
  CacheSize cache;
  SchedulerLimits batch;
};

/// The settings of speculative decoding. Only on a CPU does that leave every bit unchanged.
struct Speculation {
  bool prompt_lookup = false;
  /// May be null.
  std::unique_ptr<Drafter> draft_model;
  int max_draft_tokens = kMaxDraftTokens;
  Speculator::Clock clock;
};

/// Runs requests on a decoder with continuous batching. A request's results do not depend on what
/// else is running.
class Engine {
 public:
  Engine(Backend& backend, Decoder& decoder, CacheFormat cache, const EngineLimits& limits,
         Speculation speculation = {});

  /// Throws if `submit` would. Unlike the other methods, it is thread-safe.
  void check(const Request& request) const;
  /// Throws if the request cannot be served, leaving the others unharmed.
  RequestId submit(Request request);
  /// Does nothing if the request has ended.
  void cancel(RequestId id);
  bool busy() const { return !jobs_.empty(); }
  const Scheduler& scheduler() const { return scheduler_; }
  const CacheManager& cache_manager() const { return cache_manager_; }
  /// How many draft tokens have been accepted.
  std::int64_t accepted_tokens() const { return accepted_tokens_; }

  /// Gives each later event the log-probability of its token under softmax(logits / temperature),
  /// before any penalty or filter. Unlike `Request::logprobs`, it leaves the logits on the device.
  void report_sampling_logprobs(float temperature) { logprob_temperature_ = temperature; }

  /// Runs one forward pass of the model. The events are valid until the next.
  std::span<const Event> step();

 private:
  /// The most rows of logits that the host keeps for log-probabilities. The memory plan counts
  /// them.
  static constexpr int kKeptRows = 8;

  struct Job : Sequence {
    RequestId id = 0;
    Request request;
    /// The length at which the sequence ends.
    int limit = 0;
    /// Whether it needs the hidden state of every prompt token, and how many it has been given.
    bool needs_whole_prompt = false;
    int reported = 0;
    Pooler pooler;
    std::vector<TokenLogprobs> prompt_logprobs;
    std::optional<grammar::Matcher> matcher;
    std::optional<ThinkingBudget> thinking;
    std::optional<text::StreamDetokenizer> detokenizer;
    std::optional<text::StopStrings> stop;
    /// How much text has been detokenized.
    size_t text_bytes = 0;

    bool reports_prompt() const { return needs_whole_prompt && reported < prompt_length; }
    bool keeps_logits() const { return request.logprobs.has_value(); }
    bool is_below_min_tokens() const {
      return length() - draft_tokens - prompt_length < request.min_tokens;
    }
    bool edits_logits() const {
      return matcher || request.adjustments.any() || is_below_min_tokens() ||
             (thinking && thinking->may_force(draft_tokens));
    }
  };

  static const Adapter* adapter_of(const Job& job);
  /// How many of the chunk's last tokens need their hidden state.
  static int outputs_of(const Chunk& chunk);
  bool only_decodes() const;
  /// Appends draft tokens to the sequences.
  void propose_drafts();
  /// Appends the sampled tokens of the job whose rows start at `row`, up to the first that differs
  /// from its draft, and commits the chunk.
  void accept(int row);
  void generate(std::span<const Chunk> chunks, const Tensor& hidden);
  void report_prompt(Job& job, const Tensor& hidden);
  /// `hidden` belongs to the tokens from `position` on.
  void pool(Job& job, int position, const Tensor& hidden);
  /// The only event of a job that generates nothing.
  Event end_of_prefill(Job& job) const;
  /// Sets `integers_` to a token for each of `sampled_jobs_`. If a job needs its logits on the
  /// host, it only sets `device_logits_`, and `token_at` samples from those.
  void sample(const Tensor& hidden);
  TokenId token_at(int row);
  /// Samples from row `first` on, and sets `logprobs_` for the rows that want them. It stops once
  /// kKeptRows have been kept, or at a row that follows a draft token, since a grammar must accept
  /// that token first. Returns the next row.
  int sample_on_host(int first);
  /// Sets `sampling_losses_` for the rows from `first` on, whose tokens are `ids`.
  void score_sampled(int first, const Tensor& ids);
  static void edit_logits(Job& job, SampleRequest& row, std::span<float> logits);
  static Event event_for(Job& job, TokenId token, Finish finish);
  static Event extend(Job& job, TokenId token);

  Backend& backend_;
  Decoder& decoder_;
  int context_;
  DecoderCache cache_;
  CacheManager cache_manager_;
  BatchBuilder builder_;
  Scheduler scheduler_;
  std::map<RequestId, Job> jobs_;
  RequestId next_id_ = 0;
  std::optional<Speculator> speculator_;
  int max_draft_tokens_;
  std::int64_t accepted_tokens_ = 0;
  std::optional<float> logprob_temperature_;

  // These are kept between steps, so that a decode step allocates nothing.
  std::vector<DraftRequest> draft_requests_;
  /// The job of each row to sample.
  std::vector<Job*> sampled_jobs_;
  std::vector<SampleRequest> sample_requests_;
  /// The rows of the hidden states to sample from, and afterwards the sampled tokens.
  std::vector<std::int32_t> integers_;
  /// The rows before this one have been sampled, or follow a rejected draft token.
  int sampled_rows_ = 0;
  Tensor device_logits_;
  /// With `logprob_temperature_`: the logits divided by it, and each sampled token's cross-entropy.
  Tensor tempered_logits_;
  std::vector<float> sampling_losses_;
  std::vector<AdapterSegment> token_adapters_;
  std::vector<AdapterSegment> output_adapters_;
  /// One row to edit, and then the unedited rows that log-probabilities will be taken from.
  std::vector<float> logits_;
  std::vector<std::optional<TokenLogprobs>> logprobs_;
  std::vector<Event> events_;
};

}  // namespace kbit
