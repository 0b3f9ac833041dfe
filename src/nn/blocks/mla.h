// Multi-head latent attention (MLA; DeepSeek-AI, 2024, "DeepSeek-V2"). With h = norm(x):
//
//   (qn, qr) for each head = query_up(norm(query_down(h))), or query(h)
//   (l, kr) = kv_down(h)      l = norm(l)      (kn, v) for each head = kv_up(l)
//   x += output(softmax(scale * (qn · kn + rope(qr) · rope(kr))) · v)
//
// The KV cache is compressed: it holds only the latent l and kr, which all heads share. Inference
// absorbs kv_up into the queries and the results (see AbsorbedProjection), in prefill as in decode,
// so that no bit depends on the chunking. Batches of whole sequences, as in training, expand the
// keys and values instead, which is less work.
#pragma once

#include <algorithm>
#include <memory>

#include "backend/attention.h"
#include "nn/block_spec.h"

namespace kbit {

struct MlaSpec final : BlockSpecOf<MlaSpec> {
  static constexpr ModuleName kNorm{100};
  static constexpr ModuleName kQueryDown{101};
  static constexpr ModuleName kKvDown{102};
  static constexpr ModuleName kQuery{103};
  static constexpr ModuleName kQueryNorm{104};
  static constexpr ModuleName kQueryUp{105};
  static constexpr ModuleName kKvNorm{106};
  static constexpr ModuleName kKvUp{107};
  static constexpr ModuleName kOutput{108};
  static constexpr ModuleName kOutputNorm{109};

  int heads = 0;
  /// The size of the queries' latent. With 0, one projection makes the queries.
  int query_rank = 0;
  /// The size of l.
  int kv_rank = 0;
  /// The sizes of qn and kn, of qr and kr, and of v.
  int nope_dim = 0;
  int rope_dim = 0;
  int value_dim = 0;
  /// Multiplies the scores.
  float scale = 1;
  /// Whether the two down projections and the output projection have biases.
  bool bias = false;
  /// An index into DecoderSpec::ropes.
  int rope = 0;

  int query_dim() const { return nope_dim + rope_dim; }
  AttentionShape compressed_shape() const { return {heads, 1, kv_rank + rope_dim, kv_rank}; }
  /// Keys or values, whichever are shorter, are padded with zeros.
  AttentionShape expanded_shape() const { return {heads, heads, std::max(query_dim(), value_dim)}; }

  void list_modules(ModuleList& list) const override;
  StateSpec state() const override {
    return PagedKv{.shape = compressed_shape(), .whole_sequence_shape = expanded_shape()};
  }
  BlockCost cost(const DecoderSpec& decoder) const override;
  void shard(int rank, int ranks) override;
  std::unique_ptr<Block> build(const BuildContext& context) const override;
  bool operator==(const MlaSpec&) const = default;
};

}  // namespace kbit
