// GPT-2: learned position embeddings, LayerNorm, biases everywhere, and an MLP without a gate.
#include "model/families/llama.h"

namespace kbit {
namespace {

DecoderSpec describe_gpt2(const Config& config) {
  config.require("add_cross_attention", "false");
  const int width = config.size("n_inner", 4 * config.size("hidden_size"));
  DecoderSpec spec = describe_without_rope(
      config.with_defaults(fmt::format(R"({{"intermediate_size": {}}})", width)));
  spec.learned_positions = true;
  spec.norm.layer_norm = true;
  float depth = 0;
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>()) {
    if (!config.flag("scale_attn_weights")) attention.scale = 1;
    if (config.flag("scale_attn_by_inverse_layer_idx")) attention.scale /= ++depth;
    attention.qkv_bias = attention.output_bias = true;
  }
  for (MlpSpec& mlp : spec.blocks<MlpSpec>()) {
    mlp.width = width;
    mlp.gated = false;
    mlp.bias = true;
  }
  return spec;
}

}  // namespace

extern const Family kGpt2{
    .model_type = "gpt2",
    .architectures = {"GPT2LMHeadModel"},
    .keys = {{"hidden_size", "n_embd"},
             {"num_hidden_layers", "n_layer"},
             {"num_attention_heads", "n_head"},
             {"max_position_embeddings", "n_positions"},
             {"rms_norm_eps", "layer_norm_epsilon"},
             {"hidden_act", "activation_function"}},
    .defaults = R"({"n_positions": 1024, "layer_norm_epsilon": 1e-5, "scale_attn_weights": true,
                    "activation_function": "gelu_new", "tie_word_embeddings": true})",
    .describe = describe_gpt2,
    .names = {{ModuleName::embedding, "transformer.wte"},
              {ModuleName::position_embedding, "transformer.wpe"},
              {AttentionSpec::kNorm, "transformer.h.{0}.ln_1"},
              {AttentionSpec::kQuery, "transformer.h.{0}.attn.c_attn"},
              {AttentionSpec::kKey, "transformer.h.{0}.attn.c_attn"},
              {AttentionSpec::kValue, "transformer.h.{0}.attn.c_attn"},
              {AttentionSpec::kOutput, "transformer.h.{0}.attn.c_proj"},
              {MlpSpec::kNorm, "transformer.h.{0}.ln_2"},
              {MlpSpec::kUp, "transformer.h.{0}.mlp.c_fc"},
              {MlpSpec::kDown, "transformer.h.{0}.mlp.c_proj"},
              {ModuleName::final_norm, "transformer.ln_f"}},
    .path_aliases = {{"transformer.", ""}},
    .transposed = true,
    .unused = {"attn.bias", "attn.masked_bias"},
    .gguf_architecture = "gpt2"};

}  // namespace kbit
