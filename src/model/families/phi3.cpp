// Phi-3, 3.5 and 4-mini: Llama with fused matrices, a sliding window, and LongRoPE or partial RoPE.
#include "model/families/llama.h"
#include "model/families/rope_config.h"

namespace kbit {
namespace {

DecoderSpec describe_phi3(const Config& config) {
  for (const char* key : {"attention_bias", "mlp_bias", "lm_head_bias"})
    config.require(key, "false");
  DecoderSpec spec = describe_without_rope(config);
  use_rope(spec, read_rope(config, spec, {.partial = true, .yarn_is_long_rope = true}));
  read_sliding_window(spec, config);
  return spec;
}

}  // namespace

extern const Family kPhi3{.model_type = "phi3",
                          .architectures = {"Phi3ForCausalLM"},
                          .defaults = R"({"rms_norm_eps": 1e-5, "max_position_embeddings": 4096,
                    "original_max_position_embeddings": 4096})",
                          .describe = describe_phi3,
                          .names = {{AttentionSpec::kQuery, "model.layers.{0}.self_attn.qkv_proj"},
                                    {AttentionSpec::kKey, "model.layers.{0}.self_attn.qkv_proj"},
                                    {AttentionSpec::kValue, "model.layers.{0}.self_attn.qkv_proj"},
                                    {MlpSpec::kGate, "model.layers.{0}.mlp.gate_up_proj"},
                                    {MlpSpec::kUp, "model.layers.{0}.mlp.gate_up_proj"}},
                          .gguf_architecture = "phi3"};

}  // namespace kbit
