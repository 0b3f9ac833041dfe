// The arguments of the attention operations, which device code includes too.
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
  /// Divides `heads`. In grouped-query attention, head h reads KV head `h / (heads / kv_heads)`.
  int kv_heads = 0;
  int head_dim = 0;
  /// Unless 0, the KV cache is compressed, as in multi-head latent attention (MLA): neither it nor
  /// a row has values, and the first `latent_dim` elements of each key serve as its value.
  int latent_dim = 0;

  constexpr bool is_compressed() const { return latent_dim != 0; }
  constexpr int value_dim() const { return is_compressed() ? latent_dim : head_dim; }
  std::int64_t query_width() const { return std::int64_t{heads} * head_dim; }
  std::int64_t kv_width() const { return std::int64_t{kv_heads} * head_dim; }
  /// The width of the keys and the values together.
  std::int64_t cached_width() const { return (is_compressed() ? 1 : 2) * kv_width(); }
  std::int64_t qkv_width() const { return query_width() + cached_width(); }
  std::int64_t output_width() const { return std::int64_t{heads} * value_dim(); }
  /// The shape that makes QK-norm and RoPE work on rows without keys.
  AttentionShape queries_only() const { return {heads, 0, head_dim}; }
  bool operator==(const AttentionShape&) const = default;
};

/// How the dot product of a query and a key becomes a score. The steps apply in this order.
struct AttentionParams {
  float scale = 1;
  /// Unless 0, the score becomes `softcap * tanh(score / softcap)`.
  float softcap = 0;
  /// ALiBi's slopes, [1, heads] or absent. A score loses its head's slope times the key's distance.
  Tensor slopes;
  /// The sliding window. Unless 0, a query sees only this many keys, its own included.
  int window = 0;
  /// Attention sinks, [1, heads] or absent. A head's sink joins each of its softmaxes as one more
  /// score, which has no value and to which none of the steps above applies.
  Tensor sinks;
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
  /// [tokens, 1] or absent: how many leading queries of each token's sequence need no result,
  /// because they are copies of a shared prefix. Attention may leave their rows unwritten, and
  /// their rows of `dy` must be zero.
  Tensor unused_queries;
};

/// The floats that a CPU thread holds for each key in attention's backward pass: the key in two
/// layouts, the value, their two gradients, and the scores of 64 queries with their gradients.
constexpr std::int64_t attention_thread_workspace(std::int64_t head_dim) {
  return 5 * head_dim + 2 * 64;
}

}  // namespace kbit
