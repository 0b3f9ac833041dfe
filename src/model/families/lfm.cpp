// LFM2 and 2.5 have a gated short convolution in most layers, and Qwen3's attention in the others.
// LFM3 adds sliding windows, proportional RoPE, a gate on each head, and norms on the outputs.
#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "backend/recurrent.h"
#include "base/arithmetic.h"
#include "model/families/layer_types.h"
#include "model/families/llama.h"
#include "model/families/rope_config.h"
#include "nn/blocks/short_conv.h"

namespace kbit {
namespace {

constexpr std::string_view kConvLayer = "conv";

/// Gives each layer the first block that its type names.
void use_lfm_layers(DecoderSpec& spec, const Config& config,
                    const std::vector<std::string>& types) {
  require_silu(config, "hidden_act");
  ShortConvSpec conv;
  conv.channels = spec.hidden_size;
  conv.taps = config.size("conv_L_cache", std::nullopt, kMaxConvTaps);
  if (conv.taps == 1) throw config.unsupported("conv_L_cache", "2 or more");
  conv.bias = config.flag("conv_bias");
  for (size_t i = 0; i < types.size(); ++i) {
    AnyBlockSpec& block = spec.layers[i].blocks.front();
    if (types[i] == kConvLayer) {
      block = conv;
      continue;
    }
    AttentionSpec& attention = *block.as<AttentionSpec>();
    attention.qk_norm = QkNorm::per_head;
    if (types[i] == kSlidingAttention) attention.window = config.size("sliding_window");
  }
}

int lfm2_mlp_width(const Config& config) {
  const int stated = config.size("block_ff_dim", config.size("intermediate_size"));
  if (!config.flag("block_auto_adjust_ff_dim")) return stated;
  const int reduced = std::max(1, 2 * stated / 3);
  const std::string key = "block_ffn_dim_multiplier";
  if (!config.has(key)) return reduced;
  if (config.positive(key) > 16) throw config.bad_value(key, "a number up to 16");
  // The product is truncated, so it needs the double precision that Python computes it in.
  const auto scaled = static_cast<int>(config.json().at(key).get<double>() * reduced);
  return static_cast<int>(round_up(std::max(1, scaled), config.size("block_multiple_of")));
}

DecoderSpec describe_lfm2(const Config& config) {
  config.require("block_use_swiglu", "true");
  DecoderSpec spec = describe_with_rope(config);
  spec.head.tied = config.get<bool>("tie_embedding").value_or(spec.head.tied);
  for (MlpSpec& mlp : spec.blocks<MlpSpec>()) mlp.width = lfm2_mlp_width(config);
  const auto full = config.get<std::vector<int>>("full_attn_idxs");
  const auto by_index = [&](int layer) {
    return !full || std::ranges::count(*full, layer) > 0 ? kFullAttention : kConvLayer;
  };
  use_lfm_layers(
      spec, config,
      read_layer_types(config, spec.layers.size(), {kConvLayer, kFullAttention}, by_index));
  return spec;
}

std::string_view usual_lfm3_layer(int layer) {
  if (layer % 4 == 2) return kFullAttention;
  return layer % 4 == 0 && layer > 0 ? kSlidingAttention : kConvLayer;
}

DecoderSpec describe_lfm3(const Config& config) {
  DecoderSpec spec = describe_without_rope(config);
  spec.norm.epsilon = config.positive("rms_norm_eps", config.positive("norm_eps"));
  spec.norm.on_outputs = config.flag("use_sandwich_norm");
  use_lfm_layers(
      spec, config,
      read_layer_types(config, spec.layers.size(), {kConvLayer, kFullAttention, kSlidingAttention},
                       usual_lfm3_layer));
  read_attention_bias(spec, config);
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>())
    attention.gate = config.flag("use_attention_gate") ? OutputGate::per_head : OutputGate::none;
  config.require("rope_scaling", "null");
  const Config by_type = rope_parameters_by_layer_type(config);
  use_rope_by_layer_type(spec, by_type.section("sliding_attention"),
                         by_type.section("full_attention"), config);
  return spec;
}

ModulePaths with_lfm_names(ModulePaths names) {
  names.insert({{ShortConvSpec::kNorm, "model.layers.{0}.operator_norm"},
                {ShortConvSpec::kInput, "model.layers.{0}.conv.in_proj"},
                {ShortConvSpec::kConv, "model.layers.{0}.conv.conv"},
                {ShortConvSpec::kOutput, "model.layers.{0}.conv.out_proj"},
                {AttentionSpec::kNorm, "model.layers.{0}.operator_norm"},
                {MlpSpec::kNorm, "model.layers.{0}.ffn_norm"},
                {MlpSpec::kGate, "model.layers.{0}.feed_forward.w1"},
                {MlpSpec::kUp, "model.layers.{0}.feed_forward.w3"},
                {MlpSpec::kDown, "model.layers.{0}.feed_forward.w2"},
                {ModuleName::final_norm, "model.embedding_norm"}});
  return names;
}

}  // namespace

extern const Family kLfm2{
    .model_type = "lfm2",
    .architectures = {"Lfm2ForCausalLM"},
    .keys = {{"rms_norm_eps", "norm_eps"}},
    .defaults = R"({"intermediate_size": 12288, "num_key_value_heads": 8, "norm_eps": 1e-5,
                    "rope_theta": 1e6, "max_position_embeddings": 128000, "conv_L_cache": 3,
                    "tie_word_embeddings": true, "block_auto_adjust_ff_dim": true,
                    "block_ffn_dim_multiplier": 1, "block_multiple_of": 256})",
    .describe = describe_lfm2,
    .names = with_lfm_names({{AttentionSpec::kQueryNorm, "model.layers.{0}.self_attn.q_layernorm"},
                             {AttentionSpec::kKeyNorm, "model.layers.{0}.self_attn.k_layernorm"},
                             {AttentionSpec::kOutput, "model.layers.{0}.self_attn.out_proj"}}),
    .gguf_architecture = "lfm2"};

extern const Family kLfm3{
    .model_type = "lfm3",
    .architectures = {"Lfm3ForCausalLM"},
    .defaults = R"({"num_key_value_heads": 4, "head_dim": 128, "norm_eps": 1e-5,
                    "max_position_embeddings": 128000, "conv_L_cache": 7, "sliding_window": 256,
                    "tie_word_embeddings": true, "use_sandwich_norm": true,
                    "use_attention_gate": true, "rope_theta": 1e6,
                    "rope_parameters": {
                      "sliding_attention": {"rope_theta": 1e4},
                      "full_attention": {"rope_type": "proportional",
                                         "partial_rotary_factor": 0.5}}})",
    .describe = describe_lfm3,
    .names = with_lfm_names({{ShortConvSpec::kOutputNorm, "model.layers.{0}.post_operator_norm"},
                             {AttentionSpec::kGate, "model.layers.{0}.self_attn.g_proj"},
                             {AttentionSpec::kOutputNorm, "model.layers.{0}.post_operator_norm"},
                             {MlpSpec::kOutputNorm, "model.layers.{0}.post_ffn_norm"}}),
    .path_aliases = {{"g_proj", "gate_proj"}},
    .gguf_architecture = "lfm3"};

}  // namespace kbit
