// Causal self-attention with a paged KV cache: multi-head, grouped-query or multi-query. With
// h = norm(x):
//
//   q, k, v = qkv(h), then QK-norm and RoPE on q and k where the spec has them
//   a = softmax(scale * q · kᵀ) · v
//   x += output(a), or with an output gate, x += output(a * sigmoid(gate(h)))
#pragma once

#include <memory>
#include <optional>

#include "backend/backend.h"
#include "nn/block_spec.h"

namespace kbit {

/// The RMSNorm of the queries and that of the keys, which come before RoPE.
enum class QkNorm {
  none,
  /// Each head is normalized by itself, and all heads have the same weight.
  per_head,
  /// Each head is normalized by itself, without a weight.
  weightless,
  /// A token's heads are normalized together, and each has its own weight.
  all_heads,
};

/// Where the logits of the output gate come from.
enum class OutputGate {
  none,
  /// The query projection has twice the rows: each head's queries, followed by its gates.
  in_query,
  /// A separate projection gives a gate for each value of each head.
  per_channel,
  /// A separate projection gives one gate for each head.
  per_head,
};

struct AttentionSpec final : BlockSpecOf<AttentionSpec> {
  static constexpr ModuleName kNorm{2};
  static constexpr ModuleName kQuery{3};
  static constexpr ModuleName kKey{4};
  static constexpr ModuleName kValue{5};
  static constexpr ModuleName kQueryNorm{6};
  static constexpr ModuleName kKeyNorm{7};
  static constexpr ModuleName kOutput{8};
  static constexpr ModuleName kOutputNorm{9};
  static constexpr ModuleName kSinks{21};
  static constexpr ModuleName kGate{22};

  AttentionShape shape;
  /// Multiplies the scores.
  float scale = 1;
  /// Unless 0, the softcap on the scores.
  float softcap = 0;
  /// Unless 0, the size of the sliding window.
  int window = 0;
  bool alibi = false;
  /// Whether each head has a learned attention sink. See AttentionParams::sinks.
  bool sinks = false;
  bool qkv_bias = false;
  bool output_bias = false;
  QkNorm qk_norm = QkNorm::none;
  /// Whether each value head goes through an RMSNorm without a weight.
  bool value_norm = false;
  /// Whether the key projection's output, from before QK-norm and RoPE, also serves as the values.
  bool value_from_key = false;
  OutputGate gate = OutputGate::none;
  /// An index into DecoderSpec::ropes. Without one, the block has no RoPE.
  std::optional<int> rope;
  /// If present, the block computes only queries, and attends to the keys and values of this entry
  /// of DecoderSpec::states. That block must have the same shape and window.
  std::optional<int> kv_source;
  /// A block that shares its keys and values, and those that read them, name the same entry of
  /// ForwardContext::side_values. It carries them where the KV cache does not keep them.
  std::optional<int> kv_side_value;
  /// The numbers of query heads that lower and higher ranks hold. ALiBi's slopes depend on them.
  int heads_before = 0;
  int heads_after = 0;

  void list_modules(ModuleList& list) const override;
  StateSpec state() const override;
  BlockCost cost(const DecoderSpec& decoder) const override;
  void shard(int rank, int ranks) override;
  std::unique_ptr<Block> build(const BuildContext& context) const override;
  bool operator==(const AttentionSpec&) const = default;
};

}  // namespace kbit
