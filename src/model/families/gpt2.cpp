// GPT-2: learned positions, layer norms, biases everywhere, and an MLP without a gate.
#include "model/families/llama.h"

namespace kbit {
namespace {

DecoderSpec describe_gpt2(const Config& config) {
  config.require("add_cross_attention", "false");
  const int width = config.size("n_inner", 4 * config.size("hidden_size"));
  DecoderSpec spec =
      describe_plain(config.with_defaults(fmt::format(R"({{"intermediate_size": {}}})", width)));
  spec.learned_positions = true;
  spec.norm.layer_norm = true;
  for (int i = 0; i < std::ssize(spec.layers); ++i) {
    auto& [attention, mlp] = spec.layers[i];
    if (!config.flag("scale_attn_weights")) attention.scale = 1;
    if (config.flag("scale_attn_by_inverse_layer_idx"))
      attention.scale /= static_cast<float>(i + 1);
    attention.qkv_bias = attention.output_bias = mlp.bias = true;
    mlp.width = width;
    mlp.gated = false;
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
    .names = {{Role::embedding, "transformer.wte"},
              {Role::position_embedding, "transformer.wpe"},
              {Role::attention_norm, "transformer.h.{0}.ln_1"},
              {Role::query, "transformer.h.{0}.attn.c_attn"},
              {Role::key, "transformer.h.{0}.attn.c_attn"},
              {Role::value, "transformer.h.{0}.attn.c_attn"},
              {Role::attention_output, "transformer.h.{0}.attn.c_proj"},
              {Role::mlp_norm, "transformer.h.{0}.ln_2"},
              {Role::up, "transformer.h.{0}.mlp.c_fc"},
              {Role::down, "transformer.h.{0}.mlp.c_proj"},
              {Role::final_norm, "transformer.ln_f"}},
    .respellings = {{"transformer.", ""}},
    .transposed = true,
    .redundant = {".attn.bias", ".attn.masked_bias"},
    .gguf_architecture = "gpt2"};

}  // namespace kbit
