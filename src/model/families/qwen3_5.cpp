// Qwen3.5, 3.6 and 3.8. Three layers in four have gated DeltaNet in place of attention. The others
// have Qwen3's attention with an output gate and partial RoPE. Norms multiply by 1 + w.
#include "model/families/qwen3_5.h"

#include <fmt/format.h>

#include "model/families/layer_types.h"
#include "model/families/llama.h"
#include "model/families/rope_config.h"
#include "nn/blocks/gated_delta_net.h"

namespace kbit {
namespace {

GatedDeltaNetSpec read_gated_delta_net(const Config& config) {
  // The convolution and the output gate use SiLU whatever the MLP does.
  for (const char* key : {"hidden_act", "output_gate_type"}) require_silu(config, key);
  GatedDeltaNetSpec block;
  block.shape = {.heads = config.size("linear_num_value_heads", 32, kMaxHeads),
                 .key_heads = config.size("linear_num_key_heads", 16, kMaxHeads),
                 .key_dim = config.size("linear_key_head_dim", 128, kMaxHeadDim),
                 .value_dim = config.size("linear_value_head_dim", 128, kMaxHeadDim)};
  if (block.shape.heads % block.shape.key_heads != 0) {
    throw config.bad_value("linear_num_key_heads",
                           fmt::format("a divisor of {} value heads", block.shape.heads));
  }
  block.taps = config.size("linear_conv_kernel_dim", 4, kMaxConvTaps);
  return block;
}

}  // namespace

DecoderSpec describe_qwen3_5(const Config& config) {
  config.require("attn_output_gate", "true");
  DecoderSpec spec = describe_without_rope(config);
  use_rope(spec, read_rope(config, spec, {.partial = true}));
  read_attention_bias(spec, config);
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>()) {
    attention.qk_norm = QkNorm::per_head;
    attention.gate = OutputGate::in_query;
  }
  spec.norm.weight_offset = 1;
  spec.norm.overrides[GatedDeltaNetSpec::kHeadNorm] = {.weight_offset = 0};

  const GatedDeltaNetSpec delta_net = read_gated_delta_net(config);
  const int interval = config.size("full_attention_interval", 4);
  const auto types = read_layer_types(
      config, spec.layers.size(), {kLinearAttention, kFullAttention},
      [&](int layer) { return (layer + 1) % interval == 0 ? kFullAttention : kLinearAttention; });
  for (size_t i = 0; i < types.size(); ++i) {
    if (types[i] == kLinearAttention) spec.layers[i].blocks.front() = delta_net;
  }
  return spec;
}

ModulePaths with_delta_net_names(ModulePaths names) {
  using Spec = GatedDeltaNetSpec;
  names.insert({{Spec::kNorm, "model.layers.{0}.input_layernorm"},
                {Spec::kQkv, "model.layers.{0}.linear_attn.in_proj_qkv"},
                {Spec::kOutputGate, "model.layers.{0}.linear_attn.in_proj_z"},
                {Spec::kBeta, "model.layers.{0}.linear_attn.in_proj_b"},
                {Spec::kStep, "model.layers.{0}.linear_attn.in_proj_a"},
                {Spec::kConv, "model.layers.{0}.linear_attn.conv1d"},
                {Spec::kLogRate, "model.layers.{0}.linear_attn.A_log"},
                {Spec::kStepBias, "model.layers.{0}.linear_attn.dt_bias"},
                {Spec::kHeadNorm, "model.layers.{0}.linear_attn.norm"},
                {Spec::kOutput, "model.layers.{0}.linear_attn.out_proj"}});
  return names;
}

extern const Family kQwen35Text{
    .model_type = "qwen3_5_text",
    .architectures = {"Qwen3_5ForCausalLM"},
    .defaults = R"({"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288,
                    "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
                    "head_dim": 256, "partial_rotary_factor": 0.25,
                    "max_position_embeddings": 32768})",
    .describe = describe_qwen3_5,
    .names = with_delta_net_names({}),
    .mtp = "mtp",
    .gguf_architecture = "qwen35"};

extern const Wrapper kQwen35{.model_type = "qwen3_5",
                             .architectures = {"Qwen3_5ForConditionalGeneration"},
                             .text_models = {&kQwen35Text},
                             .towers = {"visual"}};

}  // namespace kbit
