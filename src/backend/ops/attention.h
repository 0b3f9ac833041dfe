// Causal attention over a paged KV cache. backend/attention.h describes the arguments.
#pragma once

#include <cstdint>
#include <memory>

#include "backend/attention.h"
#include "backend/ops/tensor.h"

namespace kbit {

class AttentionOps : public virtual TensorOps {
 public:
  virtual std::unique_ptr<KvCache> make_kv_cache(const AttentionShape& shape, Compute compute,
                                                 int blocks) = 0;
  virtual std::uint64_t kv_block_bytes(const AttentionShape& shape, Compute compute) const = 0;
  /// An int8 KV cache holds a scale for each head of each token. Without
  /// Capabilities::int8_kv_cache, these two throw an Error.
  virtual std::unique_ptr<KvCache> make_int8_kv_cache(const AttentionShape& shape, int blocks);
  virtual std::uint64_t int8_kv_block_bytes(const AttentionShape& shape) const;

  /// Writes the keys and values of `qkv` to the KV cache, then lets each query attend to its
  /// sequence's positions up to its own. Returns [tokens, query width].
  virtual Tensor attention(const Tensor& qkv, KvCache& cache, const BatchLayout& layout,
                           const AttentionParams& params) = 0;
  /// The batch must hold its sequences whole, since this reads no KV cache. A compressed `qkv`
  /// allows 16-bit arithmetic.
  virtual Tensor attention_backward(const Tensor& qkv, const AttentionShape& shape,
                                    const BatchLayout& layout, const AttentionParams& params,
                                    const Tensor& dy);
};

}  // namespace kbit
