#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "server/routes/generation_request.h"

namespace kbit::server {

/// What a route keeps of an answer until its client has read it, in bytes, with all copies.
struct OutputCosts {
  /// For each byte of the text as JSON writes it.
  std::uint64_t text;
  /// For each token that is listed with a log-probability, and for each ten bytes of its spelling.
  std::uint64_t logprob;
  /// For the parts of the request that the response repeats.
  std::uint64_t repeated = 0;
};

/// The length of `text` in a JSON string, at most.
std::uint64_t escaped_size(std::string_view text);

/// The memory of one order's sequences and of their answers. Enough for tokens of a usual length is
/// reserved at the start, so that an order which is too large is refused before any work is done.
/// Whatever finds no room throws OutOfRequestMemory.
class ReplyMemory {
 public:
  /// `generation` must outlive it.
  ReplyMemory(const RouteContext& context, const GenerationRequest& generation,
              const OutputCosts& costs);

  /// Before the event is added to the answer.
  void add(const Event& event);
  void add_tool_call();
  std::shared_ptr<const Reservation> output() const { return output_; }
  /// Leaves the output to those who share it. Call it before the answer's end is sent, or the
  /// client's next request may find the memory still taken.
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
