// Qwen3.5's mixtures of experts, and Qwen3-Next, which has the same network with DeltaNet's input
// matrices fused by key head. Both add a shared expert behind a sigmoid gate.
#include <utility>

#include "model/families/llama.h"
#include "model/families/moe_config.h"
#include "model/families/qwen3_5.h"
#include "nn/blocks/gated_delta_net.h"

namespace kbit {
namespace {

MoeSpec read_moe_with_shared_expert(const DecoderSpec& spec, const Config& config) {
  MlpSpec mlp = *spec.layers[0].find<MlpSpec>();
  mlp.width = config.size("moe_intermediate_size");
  MoeSpec moe = read_moe(config, mlp, "num_experts");
  mlp.width = config.size("shared_expert_intermediate_size");
  moe.shared = mlp;
  moe.shared_output_gate = true;
  return moe;
}

DecoderSpec describe_qwen3_5_moe(const Config& config) {
  config.require("norm_topk_prob", "true");
  config.require("mlp_only_layers", "[]");
  DecoderSpec spec = describe_qwen3_5(config);
  const MoeSpec moe = read_moe_with_shared_expert(spec, config);
  for (LayerSpec& layer : spec.layers) layer.blocks.back() = moe;
  return spec;
}

DecoderSpec describe_qwen3_next(const Config& config) {
  config.require("use_sliding_window", "false");
  DecoderSpec spec = describe_qwen3_5(config);
  for (GatedDeltaNetSpec& block : spec.blocks<GatedDeltaNetSpec>()) block.interleaved = true;
  if (config.get<int>("num_experts") != 0)
    use_qwen_moe_layers(spec, config, read_moe_with_shared_expert(spec, config));
  return spec;
}

ModulePaths with_shared_expert_names(ModulePaths names) {
  names.insert({{MoeSpec::kSharedGate, "model.layers.{0}.mlp.shared_expert.gate_proj"},
                {MoeSpec::kSharedUp, "model.layers.{0}.mlp.shared_expert.up_proj"},
                {MoeSpec::kSharedDown, "model.layers.{0}.mlp.shared_expert.down_proj"}});
  return with_delta_net_names(std::move(names));
}

}  // namespace

extern const Family kQwen35MoeText{
    .model_type = "qwen3_5_moe_text",
    .architectures = {"Qwen3_5MoeForCausalLM"},
    .keys = {{"intermediate_size", "moe_intermediate_size"}},
    .defaults = R"({"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40,
                    "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
                    "partial_rotary_factor": 0.25, "max_position_embeddings": 32768,
                    "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
                    "shared_expert_intermediate_size": 512})",
    .describe = describe_qwen3_5_moe,
    .names = with_shared_expert_names({}),
    .experts = {.saves_stacked = true, .also_loads_unstacked = true},
    .mtp = "mtp",
    .gguf_architecture = "qwen35moe"};

extern const Wrapper kQwen35Moe{.model_type = "qwen3_5_moe",
                                .architectures = {"Qwen3_5MoeForConditionalGeneration"},
                                .text_models = {&kQwen35MoeText},
                                .towers = {"visual"}};

extern const Family kQwen3Next{
    .model_type = "qwen3_next",
    .architectures = {"Qwen3NextForCausalLM"},
    .defaults = R"({"intermediate_size": 5632, "num_key_value_heads": 2, "head_dim": 256,
                    "partial_rotary_factor": 0.25, "max_position_embeddings": 32768,
                    "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
                    "shared_expert_intermediate_size": 512, "norm_topk_prob": true})",
    .describe = describe_qwen3_next,
    .names = with_shared_expert_names(
        {{GatedDeltaNetSpec::kQkv, "model.layers.{0}.linear_attn.in_proj_qkvz"},
         {GatedDeltaNetSpec::kBeta, "model.layers.{0}.linear_attn.in_proj_ba"}}),
    .experts = {.peft_targets_by_module_name = true},
    .mtp = "mtp",
    .gguf_architecture = "qwen3next"};

}  // namespace kbit
