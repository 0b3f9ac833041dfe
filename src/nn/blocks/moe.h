// A sparse mixture of experts (MoE), as in Mixtral. With h = norm(x), and p the routing weights
// that RouterParams makes of router(h):
//
//   x += Σ p[e] * expert[e](h), over the top-k experts e of each token
//
// A shared expert, which every token uses, adds sigmoid(shared_gate(h)) * shared(h), or shared(h)
// alone. With a latent width, the routed sum is latent_up(Σ p[e] * expert[e](latent_down(h))).
//
// Under tensor parallelism every rank holds a shard of every expert.
#pragma once

#include <memory>
#include <optional>

#include "backend/backend.h"
#include "nn/block_spec.h"
#include "nn/blocks/mlp.h"

namespace kbit {

/// The block takes the place of an MLP, and its norms have MlpSpec's names.
struct MoeSpec final : BlockSpecOf<MoeSpec> {
  static constexpr ModuleName kRouter{14};
  static constexpr ModuleName kExpertGate{15};
  static constexpr ModuleName kExpertUp{16};
  static constexpr ModuleName kExpertDown{17};
  /// With `clamped_swiglu`, this one matrix replaces kExpertGate and kExpertUp. Its rows alternate
  /// between the two.
  static constexpr ModuleName kExpertGateUp{40};
  static constexpr ModuleName kSelectionBias{41};
  static constexpr ModuleName kExpertScales{42};
  static constexpr ModuleName kSharedGate{43};
  static constexpr ModuleName kSharedUp{44};
  static constexpr ModuleName kSharedDown{45};
  static constexpr ModuleName kSharedOutputGate{46};
  static constexpr ModuleName kLatentDown{47};
  static constexpr ModuleName kLatentUp{48};

  /// The MLP that each routed expert is.
  MlpSpec expert;
  /// If present, this replaces the activation of `expert`, which must be gated.
  std::optional<ClampedSwiglu> clamped_swiglu;
  int experts = 0;

  RouterParams routing;
  bool router_bias = false;
  /// Whether the router is an ordinary linear module in transformers, which bitsandbytes and PEFT
  /// treat like any other. Most routers are bare parameters.
  bool router_is_linear = false;
  /// Whether the router has these tensors of RouterTensors.
  bool selection_bias = false;
  bool expert_scales = false;

  std::optional<MlpSpec> shared;
  bool shared_output_gate = false;

  /// The width of the routed experts' inputs and outputs, or 0 for the hidden size.
  int latent_size = 0;
  bool latent_bias = false;

  /// Adds only the modules of RoutedExperts, for another block that runs those.
  void list_routed_experts(ModuleList& list) const;

  void list_modules(ModuleList& list) const override;
  StateSpec state() const override { return {}; }
  BlockCost cost(const DecoderSpec& decoder) const override;
  void shard(int rank, int ranks) override;
  std::unique_ptr<Block> build(const BuildContext& context) const override;
  bool operator==(const MoeSpec&) const = default;
};

}  // namespace kbit
