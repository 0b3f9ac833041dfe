// The arguments of the attention kernels.
#pragma once

#include <cstdint>

#include "backend/matrix.h"
#include "backend/tensor.h"

namespace kbit {

/// The KV cache is allocated in blocks of this many tokens, as in PagedAttention.
inline constexpr int kKvBlockTokens = 32;

/// A row of queries, keys and values holds `heads`, `kv_heads` and `kv_heads` heads, in that order.
struct AttentionShape {
  int heads = 0;
  /// Divides `heads`. Query head h reads number `h / (heads / kv_heads)`.
  int kv_heads = 0;
  int head_dim = 0;

  std::int64_t query_width() const { return std::int64_t{heads} * head_dim; }
  std::int64_t kv_width() const { return std::int64_t{kv_heads} * head_dim; }
  std::int64_t qkv_width() const { return query_width() + 2 * kv_width(); }
  bool operator==(const AttentionShape&) const = default;
};

/// How a query's product with a key becomes a score. The steps apply in this order.
struct AttentionParams {
  float scale = 1;
  /// Unless 0, the score is squeezed to `softcap * tanh(score / softcap)`.
  float softcap = 0;
  /// [1, heads] or absent: each head's score loses its slope times the distance to the key (ALiBi).
  Tensor slopes;
  /// Unless 0, a query sees only this many keys, its own included.
  int window = 0;
};

/// Which values of a head turn together: (i, i + f) for f frequencies, or (2i, 2i + 1).
enum class RopeStyle { neox, interleaved };

/// Turning back is also the backward step of turning forward.
enum class RopeDirection { forward = 1, inverse = -1 };

struct Rope {
  /// Radians per position: [1, f], or [2, f] with a row for sequences longer than `switch_length`.
  Tensor frequencies;
  int switch_length = 0;
  /// Multiplies the cosines and sines.
  float magnitude = 1;
};

/// One layer's KV cache, in the layout of the back end that made it.
class KvCache {
 public:
  explicit KvCache(const AttentionShape& shape) : shape_(shape) {}
  virtual ~KvCache() = default;

  const AttentionShape& shape() const { return shape_; }

 private:
  AttentionShape shape_;
};

/// One row of BatchLayout::sequences.
struct SequenceRows {
  /// The sequence's new tokens are these rows of the batch, at consecutive positions.
  std::int32_t first_row;
  std::int32_t rows;
  /// Where the sequence's entries start in BatchLayout::block_table.
  std::int32_t table_start;
};

/// Where the tokens of a ragged batch belong. All tensors are int32.
struct BatchLayout {
  /// [tokens, 1]
  Tensor positions;
  /// [sequences, 3], each row a SequenceRows.
  Tensor sequences;
  /// [any, 1]. Entry `table_start + p / kKvBlockTokens` is the KV block that holds position p of a
  /// sequence. A block that lies wholly behind the sliding window of the sequence's first new token
  /// may have been freed, so kernels must not read it, even with a mask.
  Tensor block_table;
  /// [tokens, 1]: how long each token's sequence is, with the tokens that later batches will bring.
  Tensor lengths;
};

}  // namespace kbit
