// A sparse mixture of experts (MoE), as in Mixtral. With h = norm(x) and p = softmax(router(h)):
//
//   x += Σ p[e] * expert[e](h), over the top-k experts e of each token
//
// Under tensor parallelism every rank holds a shard of every expert.
#pragma once

#include <memory>

#include "nn/block_spec.h"
#include "nn/blocks/mlp.h"

namespace kbit {

/// The block takes the place of an MLP, and its norms have MlpSpec's names.
struct MoeSpec final : BlockSpecOf<MoeSpec> {
  static constexpr ModuleName kRouter{14};
  static constexpr ModuleName kExpertGate{15};
  static constexpr ModuleName kExpertUp{16};
  static constexpr ModuleName kExpertDown{17};

  /// The MLP that each expert is.
  MlpSpec expert;
  int experts = 0;
  int top_k = 0;
  /// Whether the top-k routing weights are scaled to a sum of 1 (`norm_topk_prob`).
  bool renormalize = true;

  void list_modules(ModuleList& list) const override;
  StateSpec state() const override { return {}; }
  BlockCost cost(const DecoderSpec& decoder) const override;
  void shard(int rank, int ranks) override { expert.shard(rank, ranks); }
  std::unique_ptr<Block> build(const BuildContext& context) const override;
  bool operator==(const MoeSpec&) const = default;
};

}  // namespace kbit
