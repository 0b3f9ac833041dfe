// GLM-4.5 to 4.7: Llama with RoPE on half of each head, optional QK-norm and biases on Q, K and V,
// and DeepSeek-V3's mixture of experts after the first layers.
#include "model/families/llama.h"
#include "model/families/moe_config.h"
#include "model/families/rope_config.h"

namespace kbit {
namespace {

DecoderSpec describe_glm4_moe(const Config& config) {
  DecoderSpec spec = describe_without_rope(config);
  use_rope(spec, read_rope(config, spec, {.partial = true}));
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>()) {
    attention.qkv_bias = config.flag("attention_bias");
    attention.qk_norm = config.flag("use_qk_norm") ? QkNorm::per_head : QkNorm::none;
  }
  read_deepseek_moe_layers(spec, config);
  return spec;
}

}  // namespace

extern const Family kGlm4Moe{
    .model_type = "glm4_moe",
    .architectures = {"Glm4MoeForCausalLM"},
    .defaults = R"({"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
                    "intermediate_size": 10944, "moe_intermediate_size": 1408,
                    "n_routed_experts": 128, "num_experts_per_tok": 8, "first_k_dense_replace": 1,
                    "max_position_embeddings": 131072})",
    .describe = describe_glm4_moe,
    .experts = {.peft_targets_by_module_name = true},
    .mtp = "model.layers.{0}",
    .keep_in_fp32 = {MoeSpec::kRouter},
    .gguf_architecture = "glm4moe"};

}  // namespace kbit
