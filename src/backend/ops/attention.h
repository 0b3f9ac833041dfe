// Causal attention over a paged KV cache. backend/attention.h describes the arguments.
#pragma once

#include <cstdint>
#include <memory>

#include "backend/attention.h"
#include "backend/ops/tensor.h"

namespace kbit {

class AttentionOps : public virtual TensorOps {
 public:
  /// `dtype` is float32, float16, or int8 with a scale for each head of each token. Without
  /// Capabilities::int8_kv_cache, these two throw an Error for int8.
  virtual std::unique_ptr<KvCache> make_kv_cache(const AttentionShape& shape, DType dtype,
                                                 int blocks) = 0;
  virtual std::uint64_t kv_block_bytes(const AttentionShape& shape, DType dtype) const = 0;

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
