#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/scheduler.h"
#include "nn/decoder.h"
#include "text/stop_strings.h"
#include "text/stream_decoder.h"

namespace kbit {

struct Request {
  std::vector<TokenId> prompt;
  /// The context may end it sooner. 0 only reads the prompt.
  int max_tokens = 0;
  Sampling sampling;
  std::vector<TokenId> end_ids;
  /// Without a tokenizer, there are ids but no text.
  std::shared_ptr<const text::Tokenizer> tokenizer;
  std::vector<std::string> stop;
  bool use_prefix_cache = true;
  /// Receives the hidden states of the whole prompt, in order, with the position of each run's
  /// first row. Such a request generates nothing.
  std::function<void(int position, const Tensor& hidden)> on_hidden;
};

using RequestId = std::uint64_t;

enum class Finish {
  none,
  /// An end token or a stop string.
  stop,
  /// `max_tokens` or the context.
  length,
  /// The logits were not finite.
  failed,
};

/// What one step did for one request.
struct Event {
  RequestId request;
  /// kNoToken if the request ended without one.
  TokenId token;
  /// Valid UTF-8 that can no longer be part of a stop string. May be empty.
  std::string text;
  Finish finish;
};

struct EngineLimits {
  /// The longest sequence, which must fit the cache.
  int context;
  SchedulerLimits batch;
};

/// Runs requests on a decoder with continuous batching. A request's results do not depend on what
/// else is running.
class Engine {
 public:
  Engine(Backend& backend, Decoder& decoder, Compute compute, const EngineLimits& limits);

  /// Throws if the request cannot be served, leaving the others unharmed.
  RequestId submit(Request request);
  /// Does nothing if the request has ended.
  void cancel(RequestId id);
  bool busy() const { return !jobs_.empty(); }

  /// Runs one forward pass. The events are valid until the next.
  std::span<const Event> step();

 private:
  struct Job : Sequence {
    RequestId id = 0;
    Request request;
    /// The length at which it ends.
    int limit = 0;
    /// How many hidden states `on_hidden` has had.
    int reported = 0;
    std::optional<text::StreamDecoder> decoder;
    std::optional<text::StopStrings> stop;
  };

  void check(const Request& request) const;
  static int outputs_of(const Chunk& chunk);
  void generate(std::span<const Chunk> chunks, const Tensor& hidden);
  static Event extend(Job& job, TokenId token);

  Backend& backend_;
  Decoder& decoder_;
  int context_;
  Cache cache_;
  BatchBuilder builder_;
  Scheduler scheduler_;
  std::map<RequestId, Job> jobs_;
  RequestId next_id_ = 0;

  // Kept between steps, so that decoding allocates nothing.
  std::vector<Job*> drawing_;
  std::vector<Draw> draws_;
  std::vector<std::int32_t> integers_;
  std::vector<Event> events_;
};

}  // namespace kbit
