// Causal attention over a paged KV cache. backend/attention.h describes the arguments.
#pragma once

#include <cstdint>
#include <memory>

#include "backend/attention.h"
#include "backend/ops/rope.h"

namespace kbit {

class AttentionOps : public RopeOps {
 public:
  /// `dtype` is float32, float16, or int8 with a scale for each head of each token. Without
  /// Capabilities::int8_kv_cache, these two throw an Error for int8.
  virtual std::unique_ptr<KvCache> make_kv_cache(const AttentionShape& shape, DType dtype,
                                                 int blocks) = 0;
  virtual std::uint64_t kv_block_bytes(const AttentionShape& shape, DType dtype) const = 0;

  /// Writes the keys and values, which are the last columns of `x`, to the KV cache.
  virtual void store_kv(const Tensor& x, KvCache& cache, const BatchLayout& layout) = 0;
  /// `apply_rope` and then `store_kv`, except that the keys in `qkv` may stay unrotated.
  virtual void rope_and_store_kv(const Tensor& qkv, const Tensor& table, RopeStyle style,
                                 KvCache& cache, const BatchLayout& layout) {
    apply_rope(qkv, cache.shape(), table, style, RopeDirection::forward);
    store_kv(qkv, cache, layout);
  }
  /// Lets the queries, which are the first columns of `x`, attend to their sequence's positions up
  /// to their own. `layout` may describe any of the tokens that the KV cache holds, with a
  /// SequenceRows for each run of positions. Returns [tokens, output width].
  virtual Tensor attend(const Tensor& x, const KvCache& cache, const BatchLayout& layout,
                        const AttentionParams& params) = 0;
  Tensor attention(const Tensor& qkv, KvCache& cache, const BatchLayout& layout,
                   const AttentionParams& params) {
    store_kv(qkv, cache, layout);
    return attend(qkv, cache, layout, params);
  }
  /// `attention` for a training step in 16-bit arithmetic, which may round differently. The batch
  /// must hold its sequences whole, the rows must have values, and `cache` may stay unwritten.
  virtual Tensor training_attention(const Tensor& qkv, KvCache& cache, const BatchLayout& layout,
                                    const AttentionParams& params) {
    return attention(qkv, cache, layout, params);
  }
  /// The batch must hold its sequences whole, since this reads no KV cache, and the rows must have
  /// values. A 16-bit `qkv`, from `compress`, allows 16-bit arithmetic.
  virtual Tensor attention_backward(const Tensor& qkv, const AttentionShape& shape,
                                    const BatchLayout& layout, const AttentionParams& params,
                                    const Tensor& dy);
};

}  // namespace kbit
