// GLM-4 in transformers' layout: Llama with biases on Q, K and V, a fused gate and up projection,
// and interleaved RoPE on half of each head. The 0414 series (`glm4`) also normalizes the output of
// each block.
#include "model/families/llama.h"
#include "model/families/rope_config.h"

namespace kbit {
namespace {

constexpr std::string_view kGlmDefaults = R"({
    "rms_norm_eps": 1.5625e-7, "head_dim": 128, "num_key_value_heads": 2, "attention_bias": true,
    "partial_rotary_factor": 0.5, "max_position_embeddings": 131072})";

DecoderSpec describe_glm(const Config& config) {
  DecoderSpec spec = describe_without_rope(config);
  RopeSpec rope = read_rope(config, spec, {.partial = true});
  rope.style = RopeStyle::interleaved;
  use_rope(spec, rope);
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>())
    attention.qkv_bias = config.flag("attention_bias");
  return spec;
}

DecoderSpec describe_glm4(const Config& config) {
  DecoderSpec spec = describe_glm(config);
  spec.norm.on_outputs = true;
  return spec;
}

}  // namespace

extern const Family kGlm{.model_type = "glm",
                         .architectures = {"GlmForCausalLM"},
                         .defaults = kGlmDefaults,
                         .describe = describe_glm,
                         .names = {{MlpSpec::kGate, "model.layers.{0}.mlp.gate_up_proj"},
                                   {MlpSpec::kUp, "model.layers.{0}.mlp.gate_up_proj"}},
                         .gguf_architecture = "chatglm"};

extern const Family kGlm4{
    .model_type = "glm4",
    .architectures = {"Glm4ForCausalLM"},
    .defaults = kGlmDefaults,
    .describe = describe_glm4,
    .names = {{AttentionSpec::kOutputNorm, "model.layers.{0}.post_self_attn_layernorm"},
              {MlpSpec::kGate, "model.layers.{0}.mlp.gate_up_proj"},
              {MlpSpec::kUp, "model.layers.{0}.mlp.gate_up_proj"},
              {MlpSpec::kOutputNorm, "model.layers.{0}.post_mlp_layernorm"}},
    .gguf_architecture = "glm4"};

}  // namespace kbit
