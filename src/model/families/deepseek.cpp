// DeepSeek-V3 and GLM-4.7-Flash: multi-head latent attention (MLA) and a sigmoid-routed MoE.
#include <cmath>
#include <string>
#include <utility>

#include "model/families/llama.h"
#include "model/families/moe_config.h"
#include "model/families/rope_config.h"
#include "nn/blocks/mla.h"

namespace kbit {
namespace {

/// With scaled RoPE, `mscale_all_dim` multiplies whole queries and keys, rotated or not.
double mla_score_growth(const Config& config) {
  const Config old = config.section("rope_scaling");
  const Config rope = old.keys().empty() ? config.section("rope_parameters") : old;
  const auto type = rope.get<std::string>(rope.has("rope_type") ? "rope_type" : "type");
  const double rate = rope.get<float>("mscale_all_dim").value_or(0);
  if (type.value_or("default") == "default" || rate == 0) return 1;
  return std::pow(1 + 0.1 * rate * std::log(std::fmax(1, rope.positive("factor"))), 2);
}

MlaSpec read_mla(const Config& config) {
  const auto size = [&](const char* key) { return config.size(key, std::nullopt, kMaxHeadDim); };
  MlaSpec mla;
  mla.heads = size("num_attention_heads");
  mla.query_rank = config.has("q_lora_rank") ? config.size("q_lora_rank") : 0;
  mla.kv_rank = size("kv_lora_rank");
  mla.nope_dim = size("qk_nope_head_dim");
  mla.rope_dim = size("qk_rope_head_dim");
  mla.value_dim = size("v_head_dim");
  mla.scale = static_cast<float>(mla_score_growth(config) / std::sqrt(mla.query_dim()));
  mla.bias = config.flag("attention_bias");
  if (mla.rope_dim % 2 != 0) throw config.bad_value("qk_rope_head_dim", "an even number");
  config.require("num_key_value_heads", std::to_string(mla.heads));
  // In transformers, `head_dim` is the size of the rotated part.
  config.require("head_dim", std::to_string(mla.rope_dim));
  return mla;
}

DecoderSpec describe_deepseek_v3(const Config& config) {
  const MlaSpec mla = read_mla(config);
  DecoderSpec spec = describe_without_rope(config);
  for (LayerSpec& layer : spec.layers) layer.blocks.front() = mla;
  // transformers builds the norms of the latents without the config's epsilon.
  for (const ModuleName name : {MlaSpec::kQueryNorm, MlaSpec::kKvNorm})
    spec.norm.overrides[name].epsilon = 1e-6F;
  RopeSpec rope = read_rope(config, spec, {.head_dim = mla.rope_dim});
  rope.style = config.flag("rope_interleave") ? RopeStyle::interleaved : RopeStyle::neox;
  use_rope(spec, std::move(rope));
  read_deepseek_moe_layers(spec, config);
  return spec;
}

DecoderSpec describe_glm4_moe_lite(const Config& config) {
  // Without `mlp_layer_types`, transformers makes only the first layer dense, whatever this says.
  if (!config.has("mlp_layer_types")) config.require("first_k_dense_replace", "1");
  return describe_deepseek_v3(config);
}

ModulePaths mla_names() {
  return {{MlaSpec::kNorm, "model.layers.{0}.input_layernorm"},
          {MlaSpec::kQueryDown, "model.layers.{0}.self_attn.q_a_proj"},
          {MlaSpec::kKvDown, "model.layers.{0}.self_attn.kv_a_proj_with_mqa"},
          {MlaSpec::kQuery, "model.layers.{0}.self_attn.q_proj"},
          {MlaSpec::kQueryNorm, "model.layers.{0}.self_attn.q_a_layernorm"},
          {MlaSpec::kQueryUp, "model.layers.{0}.self_attn.q_b_proj"},
          {MlaSpec::kKvNorm, "model.layers.{0}.self_attn.kv_a_layernorm"},
          {MlaSpec::kKvUp, "model.layers.{0}.self_attn.kv_b_proj"},
          {MlaSpec::kOutput, "model.layers.{0}.self_attn.o_proj"}};
}

}  // namespace

extern const Family kDeepseekV3{
    .model_type = "deepseek_v3",
    .architectures = {"DeepseekV3ForCausalLM"},
    .defaults = R"({"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_interleave": true,
        "max_position_embeddings": 4096, "moe_intermediate_size": 2048, "n_routed_experts": 256,
        "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3})",
    .describe = describe_deepseek_v3,
    .names = mla_names(),
    .experts = {.peft_targets_by_module_name = true},
    .mtp = "model.layers.{0}",
    .keep_in_fp32 = {MoeSpec::kRouter},
    .gguf_architecture = "deepseek2"};

extern const Family kGlm4MoeLite{
    .model_type = "glm4_moe_lite",
    .architectures = {"Glm4MoeLiteForCausalLM"},
    .defaults = R"({"q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64, "v_head_dim": 256, "rope_interleave": true, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 202752, "moe_intermediate_size": 1536, "n_routed_experts": 64,
        "num_experts_per_tok": 4, "routed_scaling_factor": 1.8, "first_k_dense_replace": 1})",
    .describe = describe_glm4_moe_lite,
    .names = mla_names(),
    .experts = {.peft_targets_by_module_name = true},
    .mtp = "model.layers.{0}",
    .keep_in_fp32 = {MoeSpec::kRouter},
    .gguf_architecture = "deepseek2"};

}  // namespace kbit
