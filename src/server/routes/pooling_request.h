// What /v1/embeddings and /classify have in common. Their requests are GenerationRequests whose
// settings ask for pooling, and for no tokens.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "runtime/input_encoder.h"
#include "server/routes/generation_request.h"

namespace kbit::server {

/// Whether the request's inputs are texts, and not token ids or a chat.
bool has_text_input(Fields& body);
/// Reads `input` or `messages` into the prompts of `generation`.
void read_pooling_inputs(RouteContext& context, const InputEncoder& encoder,
                         GenerationRequest& generation);

/// How a route writes the response's `data`.
struct PooledItems {
  std::string_view id_prefix;
  /// An upper bound on the length of what `write` returns.
  std::uint64_t max_bytes;
  /// Gives the JSON object for one input. It runs on the engine's thread.
  std::function<std::string(size_t index, const std::vector<float>& pooled)> write;
};

/// The most bytes that a float and its comma take in JSON.
inline constexpr std::uint64_t kMaxFloatBytes = 18;
/// A JSON list, with the fewest digits that give each float back exactly.
std::string float_list(std::span<const float> values);

/// Submits the prompts, and responds once all have been pooled.
void start_pooling(RouteContext& context, GenerationRequest generation, const Pooling& pooling,
                   PooledItems items);

}  // namespace kbit::server
