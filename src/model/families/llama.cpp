// Llama 1 to 3, and the many models that share its network: SmolLM, TinyLlama, Yi.
#include <cmath>

#include "model/families/families.h"
#include "model/families/rotary_config.h"

namespace kbit {
namespace {

const ModuleNames kLlamaNames{
    {Role::embedding, "model.embed_tokens"},
    {Role::attention_norm, "model.layers.{}.input_layernorm"},
    {Role::query, "model.layers.{}.self_attn.q_proj"},
    {Role::key, "model.layers.{}.self_attn.k_proj"},
    {Role::value, "model.layers.{}.self_attn.v_proj"},
    {Role::attention_output, "model.layers.{}.self_attn.o_proj"},
    {Role::mlp_norm, "model.layers.{}.post_attention_layernorm"},
    {Role::gate, "model.layers.{}.mlp.gate_proj"},
    {Role::up, "model.layers.{}.mlp.up_proj"},
    {Role::down, "model.layers.{}.mlp.down_proj"},
    {Role::final_norm, "model.norm"},
    {Role::head, "lm_head"},
};

DecoderSpec describe_llama(const Config& config) {
  DecoderSpec spec{.vocab_size = config.size("vocab_size"),
                   .hidden_size = config.size("hidden_size"),
                   .max_positions = config.size("max_position_embeddings", 2048),
                   .norm_epsilon = config.positive("rms_norm_eps", 1e-6F),
                   .tied_head = config.get<bool>("tie_word_embeddings").value_or(false)};

  const int heads = config.size("num_attention_heads", std::nullopt, kMostHeads);
  const AttentionShape shape{heads, config.size("num_key_value_heads", heads),
                             config.size("head_dim", spec.hidden_size / heads, kMostHeadDim)};
  if (heads % shape.kv_heads != 0) {
    throw config.bad_value("num_key_value_heads", fmt::format("a divisor of {} heads", heads));
  }
  const std::string activation = config.get<std::string>("hidden_act").value_or("silu");
  if (activation != "silu" && activation != "swish") {
    throw error("the activation '{}' in {} is not supported", activation, config.origin())
        .cure("choose a model that uses silu");
  }

  const bool bias = config.get<bool>("attention_bias").value_or(false);
  const LayerSpec layer{.attention = {.shape = shape,
                                      .scale = static_cast<float>(1 / std::sqrt(shape.head_dim)),
                                      .qkv_bias = bias,
                                      .output_bias = bias},
                        .mlp = {.width = config.size("intermediate_size"),
                                .bias = config.get<bool>("mlp_bias").value_or(false)}};
  spec.layers.assign(config.size("num_hidden_layers", std::nullopt, kMostLayers), layer);
  spec.rotaries = {read_rotary(config, shape.head_dim, spec.max_positions)};
  return spec;
}

}  // namespace

const Family kLlama{.model_type = "llama",
                    .architecture = "LlamaForCausalLM",
                    .module_names = kLlamaNames,
                    .describe = describe_llama};

}  // namespace kbit
