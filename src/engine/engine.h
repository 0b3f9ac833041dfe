#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/grammar/matcher.h"
#include "engine/logits.h"
#include "engine/scheduler.h"
#include "engine/speculative/prompt_lookup.h"
#include "nn/decoder.h"
#include "text/output/stop_strings.h"
#include "text/output/stream_detokenizer.h"

namespace kbit {

/// An adapter that requests can choose, made ready by Decoder::prepare.
struct EngineAdapter {
  /// Reads all its values.
  explicit EngineAdapter(std::shared_ptr<const Adapter> whole);

  std::shared_ptr<const Adapter> modules;
  /// A digest of them, under which the prefix cache keeps what they computed. Never 0.
  std::uint64_t key;
};

struct Request {
  std::vector<TokenId> prompt;
  /// The context may end it sooner. 0 only reads the prompt.
  int max_tokens = 0;
  SamplingParams sampling;
  std::vector<TokenId> end_ids;
  /// Without a tokenizer, there are ids but no text.
  std::shared_ptr<const text::Tokenizer> tokenizer;
  std::vector<std::string> stop;
  bool use_prefix_cache = true;
  /// Each value has a prefix cache of its own, so that no request learns of another scope's
  /// prompts.
  std::uint64_t cache_scope = 0;
  bool use_speculation = true;
  /// Receives the hidden states of the whole prompt, in order, with the position of each run's
  /// first row. Such a request generates nothing.
  std::function<void(int position, const Tensor& hidden)> on_hidden;

  /// Null means the decoder's own.
  std::shared_ptr<const EngineAdapter> adapter;
  /// Where the decoder's own changes between requests, this tells them apart in the prefix cache.
  std::uint64_t own_adapter_key = 0;
  Adjustments adjustments;
  /// If set, the answer is one of its texts, or the start of one. It needs the vocabulary's `trie`.
  std::shared_ptr<const grammar::Grammar> grammar;
  std::shared_ptr<const grammar::TokenTrie> trie;
  /// If set, each token comes with its log-probability and this many of the likeliest.
  std::optional<int> logprobs;
  /// The same for the prompt's tokens after the first. It needs `logprobs`.
  bool scores_prompt = false;
  /// The text leaves out special tokens, but for the `shown_ids`, which events also locate.
  bool skip_special_tokens = true;
  std::vector<TokenId> shown_ids;
};

using RequestId = std::uint64_t;

enum class Finish {
  none,
  /// An end token, a stop string, or the end of the grammar.
  stop,
  /// `max_tokens` or the context.
  length,
  /// The logits were not finite.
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
  /// In a request's first event.
  std::vector<TokenLogprobs> prompt_logprobs;
  /// If the token is among the `shown_ids`, where it lies in the answer's whole text. A stop string
  /// may hold that part back for a later event.
  std::optional<text::ByteRange> shown;
};

struct EngineLimits {
  /// The longest sequence, which must fit the cache.
  int context;
  SchedulerLimits batch;
  /// Whether to check guessed tokens beside the next one, which only a CPU does to the same bits.
  bool speculative = false;
};

/// Runs requests on a decoder with continuous batching. A request's results do not depend on what
/// else is running.
class Engine {
 public:
  Engine(Backend& backend, Decoder& decoder, CacheFormat cache, const EngineLimits& limits);

  /// Throws if `submit` would. Unlike the rest, any thread may call it at any time.
  void check(const Request& request) const;
  /// Throws if the request cannot be served, leaving the others unharmed.
  RequestId submit(Request request);
  /// Does nothing if the request has ended.
  void cancel(RequestId id);
  bool busy() const { return !jobs_.empty(); }
  const Scheduler& scheduler() const { return scheduler_; }
  /// How many tokens have needed no step of their own.
  std::int64_t accepted_tokens() const { return accepted_tokens_; }

  /// Runs one forward pass. The events are valid until the next.
  std::span<const Event> step();

 private:
  /// The most rows of logits that wait on the host for their token. The memory plan counts them.
  static constexpr int kKeptRows = 8;

  struct Job : Sequence {
    RequestId id = 0;
    Request request;
    /// The length at which it ends.
    int limit = 0;
    int prompt_length = 0;
    /// How many of the prompt's hidden states have been passed on or scored.
    int reported = 0;
    std::vector<TokenLogprobs> prompt_logprobs;
    std::optional<grammar::Matcher> matcher;
    std::optional<text::StreamDecoder> decoder;
    std::optional<text::StopStrings> stop;
    /// How much text the decoder has given.
    size_t text_bytes = 0;
    /// Looked up for this step.
    Draft expected;

    bool reports_prompt() const {
      return (request.on_hidden || request.scores_prompt) && reported < prompt_length;
    }
    bool keeps_logits() const { return request.logprobs.has_value(); }
    bool edits_logits() const { return matcher || request.adjustments.any(); }
  };

  const Adapter* adapter_of(const Job& job) const;
  static int outputs_of(const Chunk& chunk);
  bool only_decodes() const;
  /// Appends guesses to the sequences, and returns their number.
  int propose_drafts();
  /// Takes the tokens of the job whose rows of `drawing_` start at `row`, while its guesses hold.
  void accept(size_t row);
  void generate(std::span<const Chunk> chunks, const Tensor& hidden);
  void report_prompt(Job& job, const Tensor& hidden);
  /// Sets `integers_` to a token for each of `drawing_`, and `logprobs_` for those that want them.
  void draw(const Tensor& hidden);
  /// Does that from row `first` on, until kKeptRows have been kept. Returns the next row.
  int draw_on_host(const Tensor& logits, int first);
  static void edit_logits(Job& job, SampleRequest& draw, std::span<float> logits);
  static Event event_for(Job& job, TokenId token, Finish finish);
  static Event extend(Job& job, TokenId token);

  Backend& backend_;
  Decoder& decoder_;
  int context_;
  DecoderCache cache_;
  BatchBuilder builder_;
  Scheduler scheduler_;
  std::map<RequestId, Job> jobs_;
  RequestId next_id_ = 0;
  std::optional<DraftPolicy> draft_policy_;
  std::int64_t accepted_tokens_ = 0;

  // Kept between steps, so that decoding allocates nothing.
  std::vector<Job*> drawing_;
  std::vector<SampleRequest> draws_;
  std::vector<std::int32_t> integers_;
  std::vector<AdapterSegment> token_adapters_;
  std::vector<AdapterSegment> output_adapters_;
  /// One row to edit, and then the unedited rows that log-probabilities will be taken from.
  std::vector<float> logits_;
  std::vector<std::optional<TokenLogprobs>> logprobs_;
  std::vector<Event> events_;
};

}  // namespace kbit
