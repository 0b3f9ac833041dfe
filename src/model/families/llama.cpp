// Llama 1 to 3, and the many models that share its network: SmolLM, TinyLlama, Yi.
#include "model/families/llama.h"

#include <cmath>

#include "model/families/rope_config.h"

namespace kbit {
namespace {

// Far above any real model, and low enough that no size computed from a config overflows.
constexpr int kMostLayers = 4096;
constexpr int kMostHeads = 4096;
constexpr int kMostHeadDim = 4096;
constexpr int kMostExpertsInAll = 1 << 16;

Activation read_activation(const Config& config) {
  const std::string name = config.get<std::string>("hidden_act").value_or("silu");
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast")
    return Activation::gelu;
  throw config.unsupported("hidden_act", "silu, gelu_new or gelu_pytorch_tanh");
}

DecoderSpec describe_llama(const Config& config) {
  config.require("rope_interleaved", "false");
  DecoderSpec spec = describe_rope(config);
  read_attention_bias(spec, config);
  for (LayerSpec& layer : spec.layers) layer.mlp.bias = config.flag("mlp_bias");
  return spec;
}

}  // namespace

std::string_view llama_name(Role role) {
  static const ModuleNames kNames{
      {Role::embedding, "model.embed_tokens"},
      {Role::attention_norm, "model.layers.{0}.input_layernorm"},
      {Role::query, "model.layers.{0}.self_attn.q_proj"},
      {Role::key, "model.layers.{0}.self_attn.k_proj"},
      {Role::value, "model.layers.{0}.self_attn.v_proj"},
      {Role::query_norm, "model.layers.{0}.self_attn.q_norm"},
      {Role::key_norm, "model.layers.{0}.self_attn.k_norm"},
      {Role::attention_output, "model.layers.{0}.self_attn.o_proj"},
      {Role::mlp_norm, "model.layers.{0}.post_attention_layernorm"},
      {Role::gate, "model.layers.{0}.mlp.gate_proj"},
      {Role::up, "model.layers.{0}.mlp.up_proj"},
      {Role::down, "model.layers.{0}.mlp.down_proj"},
      {Role::router, "model.layers.{0}.mlp.gate"},
      {Role::expert_gate, "model.layers.{0}.mlp.experts.{1}.gate_proj"},
      {Role::expert_up, "model.layers.{0}.mlp.experts.{1}.up_proj"},
      {Role::expert_down, "model.layers.{0}.mlp.experts.{1}.down_proj"},
      {Role::final_norm, "model.norm"},
      {Role::head, "lm_head"},
  };
  return kNames.at(role);
}

DecoderSpec describe_plain(const Config& config) {
  config.require("is_causal", "true");
  DecoderSpec spec{.vocab_size = config.size("vocab_size"),
                   .hidden_size = config.size("hidden_size"),
                   .max_positions = config.size("max_position_embeddings", 2048),
                   .norm = {.epsilon = config.positive("rms_norm_eps", 1e-6F)},
                   .head = {.tied = config.flag("tie_word_embeddings")}};

  const int heads = config.size("num_attention_heads", std::nullopt, kMostHeads);
  const AttentionShape shape{heads, config.size("num_key_value_heads", heads),
                             config.size("head_dim", spec.hidden_size / heads, kMostHeadDim)};
  if (heads % shape.kv_heads != 0) {
    throw config.bad_value("num_key_value_heads", fmt::format("a divisor of {} heads", heads));
  }
  const LayerSpec layer{
      .attention = {.shape = shape, .scale = static_cast<float>(1 / std::sqrt(shape.head_dim))},
      .mlp = {.width = config.size("intermediate_size"), .activation = read_activation(config)}};
  spec.layers.assign(config.size("num_hidden_layers", std::nullopt, kMostLayers), layer);
  return spec;
}

DecoderSpec describe_rope(const Config& config) {
  DecoderSpec spec = describe_plain(config);
  use_rope(spec, read_rope(config, spec));
  return spec;
}

void read_attention_bias(DecoderSpec& spec, const Config& config) {
  for (LayerSpec& layer : spec.layers) {
    layer.attention.qkv_bias = layer.attention.output_bias = config.flag("attention_bias");
  }
}

void read_window(DecoderSpec& spec, const Config& config) {
  if (!config.has("sliding_window")) return;
  for (LayerSpec& layer : spec.layers) layer.attention.window = config.size("sliding_window");
}

void read_layer_windows(DecoderSpec& spec, const Config& config,
                        const std::function<bool(int layer)>& slides) {
  const auto types = config.get<std::vector<std::string>>("layer_types");
  if (types && types->size() != spec.layers.size()) {
    throw config.bad_value("layer_types", fmt::format("a list of {} types", spec.layers.size()));
  }
  for (int i = 0; i < std::ssize(spec.layers); ++i) {
    if (types && (*types)[i] != "sliding_attention" && (*types)[i] != "full_attention") {
      throw error("the layer type '{}' in {} is not supported", (*types)[i], config.origin())
          .cure("choose a model with only full_attention and sliding_attention");
    }
    if (types ? (*types)[i] == "sliding_attention" : slides(i)) {
      spec.layers[i].attention.window = config.size("sliding_window");
    }
  }
}

ExpertsSpec read_experts(const DecoderSpec& spec, const Config& config,
                         const std::string& count_key) {
  const int count = config.size(count_key, std::nullopt,
                                kMostExpertsInAll / static_cast<int>(spec.layers.size()));
  return {.count = count, .top_k = config.size("num_experts_per_tok", std::nullopt, count)};
}

extern const Family kLlama{.model_type = "llama",
                           .architectures = {"LlamaForCausalLM"},
                           .describe = describe_llama,
                           .gguf_architecture = "llama"};

}  // namespace kbit
