// What a layer remembers of a sequence's earlier tokens.
#pragma once

#include <cstdint>
#include <variant>

#include "backend/attention.h"

namespace kbit {

/// Keys and values for each token, in the blocks of the KV cache.
struct PagedKv {
  AttentionShape shape;
  /// The sliding window: a query sees this many keys, its own included. 0 is full attention.
  int window = 0;
};

/// A state of fixed size for each sequence, such as an SSM's, which every token overwrites.
struct Recurrent {
  std::int64_t floats = 0;
};

/// `std::monostate` stands for a layer that remembers nothing.
using StateSpec = std::variant<std::monostate, PagedKv, Recurrent>;

}  // namespace kbit
