// A dense MLP and a mixture of experts side by side, each between norms of its own, as in Gemma 4.
// The router sees the residual stream x, of H values, through yet another norm:
//
//   logits = router(rms(x) * router_scale / sqrt(H))
//   x += output_norm(mlp_output_norm(mlp(norm(x))) + experts_output_norm(experts(experts_norm(x))))
#pragma once

#include <memory>

#include "nn/block_spec.h"
#include "nn/blocks/mlp.h"
#include "nn/blocks/moe.h"

namespace kbit {

/// The block takes the place of an MLP. Its other modules have MlpSpec's and MoeSpec's names.
struct ParallelMoeSpec final : BlockSpecOf<ParallelMoeSpec> {
  static constexpr ModuleName kMlpOutputNorm{127};
  static constexpr ModuleName kRouterScale{128};
  static constexpr ModuleName kExpertsNorm{129};
  static constexpr ModuleName kExpertsOutputNorm{130};

  MlpSpec mlp;
  /// Only its router and its routed experts apply.
  MoeSpec moe;

  void list_modules(ModuleList& list) const override;
  StateSpec state() const override { return {}; }
  BlockCost cost(const DecoderSpec& decoder) const override;
  void shard(int rank, int ranks) override;
  std::unique_ptr<Block> build(const BuildContext& context) const override;
  bool operator==(const ParallelMoeSpec&) const = default;
};

}  // namespace kbit
