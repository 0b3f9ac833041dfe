// gpt-oss: attention with sinks and biases, a sliding window in every other layer, and a mixture of
// experts with biases and a clamped SwiGLU.
#include "model/families/llama.h"
#include "model/families/moe_config.h"

namespace kbit {
namespace {

constexpr std::string_view kGptOssYarn = R"({"rope_parameters": {
    "rope_type": "yarn", "factor": 32, "truncate": false,
    "original_max_position_embeddings": 4096}})";

DecoderSpec describe_gpt_oss(const Config& config) {
  DecoderSpec spec = describe_with_rope(config.with_defaults(kGptOssYarn));
  read_attention_bias(spec, config);
  read_layer_windows(spec, config, [](int layer) { return layer % 2 == 0; });
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>()) attention.sinks = true;

  MoeSpec moe = read_moe(config, *spec.layers[0].find<MlpSpec>(),
                         config.has("num_experts") ? "num_experts" : "num_local_experts");
  moe.router_bias = moe.expert.bias = true;
  moe.clamped_swiglu = {config.positive("swiglu_alpha", 1.702F),
                        config.positive("swiglu_limit", 7)};
  for (LayerSpec& layer : spec.layers) layer.blocks.back() = moe;
  return spec;
}

}  // namespace

// transformers has only stacks of these experts. Separate ones are named as in Unsloth's
// bitsandbytes checkpoints.
extern const Family kGptOss{
    .model_type = "gpt_oss",
    .architectures = {"GptOssForCausalLM"},
    .defaults = R"({"num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5,
                    "rope_theta": 150000, "sliding_window": 128, "attention_bias": true,
                    "num_local_experts": 128, "num_experts_per_tok": 4,
                    "max_position_embeddings": 131072})",
    .describe = describe_gpt_oss,
    .names = {{MoeSpec::kRouter, "model.layers.{0}.mlp.router"},
              {MoeSpec::kExpertGateUp, "model.layers.{0}.mlp.experts.gate_up_projs.{1}"},
              {MoeSpec::kExpertDown, "model.layers.{0}.mlp.experts.down_projs.{1}"}},
    .experts = {.saves_stacked = true, .transposed = true, .router_suffix = ".linear"},
    .gguf_architecture = "gpt-oss"};

}  // namespace kbit
