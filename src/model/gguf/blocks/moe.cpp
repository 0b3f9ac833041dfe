#include "nn/blocks/moe.h"

#include <array>

#include <fmt/format.h>

#include "model/gguf/blocks/blocks.h"
#include "nn/blocks/parallel_moe.h"

namespace kbit {
namespace {

constexpr auto kMoeGgufNames = std::to_array<GgufName>({
    {MoeSpec::kRouter, "blk.{}.ffn_gate_inp.weight"},
    {MoeSpec::kSelectionBias, "blk.{}.exp_probs_b.bias"},
    {MoeSpec::kExpertScales, "blk.{}.ffn_down_exps.scale"},
    {MoeSpec::kExpertGate, "blk.{}.ffn_gate_exps.weight"},
    {MoeSpec::kExpertGateUp, "blk.{}.ffn_gate_exps.weight"},
    {MoeSpec::kExpertUp, "blk.{}.ffn_up_exps.weight"},
    {MoeSpec::kExpertDown, "blk.{}.ffn_down_exps.weight"},
    {MoeSpec::kSharedGate, "blk.{}.ffn_gate_shexp.weight"},
    {MoeSpec::kSharedUp, "blk.{}.ffn_up_shexp.weight"},
    {MoeSpec::kSharedDown, "blk.{}.ffn_down_shexp.weight"},
    {MoeSpec::kSharedOutputGate, "blk.{}.ffn_gate_inp_shexp.weight"},
    {MoeSpec::kLatentDown, "blk.{}.ffn_latent_down.weight"},
    {MoeSpec::kLatentUp, "blk.{}.ffn_latent_up.weight"},
});
constexpr auto kParallelMoeGgufNames = std::to_array<GgufName>({
    {ParallelMoeSpec::kMlpOutputNorm, "blk.{}.post_ffw_norm_1.weight"},
    {ParallelMoeSpec::kRouterScale, "blk.{}.ffn_gate_inp.scale"},
    {ParallelMoeSpec::kExpertsNorm, "blk.{}.pre_ffw_norm_2.weight"},
    {ParallelMoeSpec::kExpertsOutputNorm, "blk.{}.post_ffw_norm_2.weight"},
});
constexpr int kMaxGgufExperts = 1024;

/// Only the architectures with a sigmoid router have keys for its settings.
void map_router(const MoeSpec& moe, GgufLayer& layer) {
  const RouterParams& routing = moe.routing;
  if (routing.score == RouterScore::softmax) {
    layer.architecture.require(routing.renormalize, "norm_topk_prob turned off");
    return;
  }
  constexpr int kSigmoidGating = 2;
  layer.keys.add_size("expert_gating_func", kSigmoidGating);
  layer.keys.add("expert_weights_norm", routing.renormalize);
  layer.keys.add("expert_weights_scale", routing.scale);
  if (!routing.limits_groups()) return;
  layer.architecture.require(routing.groups < moe.experts, "groups of one expert");
  layer.keys.add_size("expert_group_count", routing.groups);
  layer.keys.add_size("expert_group_used_count", routing.top_groups);
}

void map_shared_expert(const MoeSpec& moe, GgufLayer& layer) {
  const GgufArchitecture& architecture = layer.architecture;
  architecture.require(moe.shared || !architecture.needs_shared_expert, "no shared expert");
  const int width = moe.shared ? moe.shared->width : 0;
  // These architectures count the shared expert's width in routed experts.
  if (architecture.experts == GgufArchitecture::Experts::after_dense_layers)
    layer.keys.add_size("expert_shared_count", width / moe.expert.width);
  if (!moe.shared) return;
  architecture.require(!moe.shared->bias, "biases on the shared expert");
  layer.keys.add_size("expert_shared_feed_forward_length", width);
  if (GgufTensor* gate = layer.find(MoeSpec::kSharedOutputGate)) gate->reshaped = {gate->spec.cols};
}

/// Separates the gate's rows from the up projection's, with which they alternate.
void map_clamped_swiglu(const MoeSpec& moe, GgufLayer& layer) {
  layer.architecture.require(moe.clamped_swiglu == ClampedSwiglu{.alpha = 1.702F, .limit = 7},
                             "a swiglu_limit other than 7");
  GgufTensor& gate = layer.tensor(MoeSpec::kExpertGateUp);
  layer.split_off(gate, "blk.{}.ffn_up_exps.weight")
      .select_rows(run_of_each_group(moe.expert.width, 2, {1, 1}));
  gate.select_rows(run_of_each_group(moe.expert.width, 2, {0, 1}));
}

}  // namespace

GgufRole map_to_gguf(const MoeSpec& moe, GgufLayer& layer) {
  const GgufArchitecture& architecture = layer.architecture;
  architecture.require(moe.experts <= kMaxGgufExperts,
                       fmt::format("more than {} experts", kMaxGgufExperts));
  architecture.require(!moe.expert.bias || moe.clamped_swiglu, "biases on the experts");
  // The block has an MLP's norms.
  map_to_gguf(moe.expert, layer);
  layer.name(kMoeGgufNames);
  layer.shape.has_experts = true;
  layer.keys.add_size("expert_count", moe.experts);
  layer.keys.add_size("expert_used_count", moe.routing.top_k);
  layer.keys.add_size("expert_feed_forward_length", moe.expert.width);
  map_router(moe, layer);
  map_shared_expert(moe, layer);
  if (moe.clamped_swiglu) map_clamped_swiglu(moe, layer);
  // llama.cpp would add a LoRA update after the experts' scales, instead of before them.
  if (moe.expert_scales) layer.tensor(MoeSpec::kExpertDown).takes_lora = false;
  if (moe.latent_size != 0) {
    architecture.require(!moe.latent_bias, "biases on the latent projections");
    layer.keys.add_size("moe_latent_size", moe.latent_size);
    for (const ModuleName name : {MoeSpec::kLatentDown, MoeSpec::kLatentUp})
      layer.tensor(name).takes_lora = false;
  }
  return GgufRole::mlp;
}

GgufRole map_to_gguf(const ParallelMoeSpec& block, GgufLayer& layer) {
  layer.name(kParallelMoeGgufNames);
  map_to_gguf(block.moe, layer);
  // The dense MLP comes last, since its width is the layer's.
  return map_to_gguf(block.mlp, layer);
}

}  // namespace kbit
