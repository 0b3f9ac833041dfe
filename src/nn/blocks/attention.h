// Causal self-attention with a paged KV cache: multi-head, grouped-query or multi-query.
//
//   q, k, v = qkv(norm(x)), then QK-norm and RoPE on q and k where the spec has them
//   x += output(softmax(scale * q · kᵀ) · v)
#pragma once

#include <memory>
#include <optional>

#include "backend/backend.h"
#include "nn/block_spec.h"

namespace kbit {

struct AttentionSpec final : BlockSpecOf<AttentionSpec> {
  static constexpr ModuleName kNorm{2};
  static constexpr ModuleName kQuery{3};
  static constexpr ModuleName kKey{4};
  static constexpr ModuleName kValue{5};
  static constexpr ModuleName kQueryNorm{6};
  static constexpr ModuleName kKeyNorm{7};
  static constexpr ModuleName kOutput{8};
  static constexpr ModuleName kOutputNorm{9};

  AttentionShape shape;
  /// Multiplies the scores.
  float scale = 1;
  /// Unless 0, the softcap on the scores.
  float softcap = 0;
  /// Unless 0, the size of the sliding window.
  int window = 0;
  bool alibi = false;
  bool qkv_bias = false;
  bool output_bias = false;
  /// Whether each query and key head is normalized before RoPE.
  bool qk_norm = false;
  /// An index into DecoderSpec::ropes. Without one, the block has no RoPE.
  std::optional<int> rope;
  /// The numbers of query heads that lower and higher ranks hold. ALiBi's slopes depend on them.
  int heads_before = 0;
  int heads_after = 0;

  void list_modules(ModuleList& list) const override;
  StateSpec state() const override { return PagedKv{shape, window}; }
  BlockCost cost(const DecoderSpec& decoder) const override;
  void shard(int rank, int ranks) override;
  std::unique_ptr<Block> build(const BuildContext& context) const override;
  bool operator==(const AttentionSpec&) const = default;
};

}  // namespace kbit
