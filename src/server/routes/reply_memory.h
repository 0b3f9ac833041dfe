#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "server/routes/generation_request.h"

namespace kbit::server {

/// The bytes that a route holds for a response until its client has read it, counting all copies.
struct OutputCosts {
  /// The cost of each byte of the JSON-escaped text.
  std::uint64_t text;
  /// The cost of each token with a log-probability, and of each ten bytes of its spelling.
  std::uint64_t logprob;
  /// The cost of the parts of the request that the response repeats.
  std::uint64_t repeated = 0;
};

/// An upper bound on the length of `text` as a JSON string.
std::uint64_t escaped_size(std::string_view text);

/// The memory of one request's sequences and of their output. Enough for tokens of a typical length
/// is reserved at the start, so that an oversized request is rejected before any work is done. All
/// methods throw OutOfRequestMemory if they cannot reserve what they need.
class ReplyMemory {
 public:
  /// `generation` must outlive it.
  ReplyMemory(const RouteContext& context, const GenerationRequest& generation,
              const OutputCosts& costs);

  /// Call this before the event is added to the response.
  void add(const Event& event);
  void add_tool_call();
  std::shared_ptr<const Reservation> output() const { return output_; }
  /// Releases all but the output's reservation, which its other holders keep. Call it before the
  /// end of the response is sent, or the client's next request may find the memory still taken.
  void release();

 private:
  std::uint64_t listed_bytes(const TokenLogprobs& logprobs, std::uint64_t cost) const;
  void use(std::uint64_t bytes);

  const GenerationRequest& generation_;
  const OutputCosts costs_;
  Reservation sequences_;
  std::shared_ptr<Reservation> output_;
  /// How much of `output_` the events so far have taken.
  std::uint64_t used_ = 0;
};

}  // namespace kbit::server
