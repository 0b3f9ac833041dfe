// Llama 1 to 3, and the many models that share its network: SmolLM, TinyLlama, Yi.
#include "model/families/llama.h"

#include <cmath>

#include "model/families/layer_types.h"
#include "model/families/rope_config.h"

namespace kbit {
namespace {

/// Far above any real model.
constexpr int kMaxLayers = 4096;

Activation read_activation(const Config& config) {
  const std::string name = config.get<std::string>("hidden_act").value_or("silu");
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast")
    return Activation::gelu;
  if (name == "relu2") return Activation::relu2;
  throw config.unsupported("hidden_act", "silu, gelu_new, gelu_pytorch_tanh or relu2");
}

DecoderSpec describe_llama(const Config& config) {
  config.require("rope_interleaved", "false");
  DecoderSpec spec = describe_with_rope(config);
  read_attention_bias(spec, config);
  for (MlpSpec& mlp : spec.blocks<MlpSpec>()) mlp.bias = config.flag("mlp_bias");
  return spec;
}

// A nested config leaves out even the sizes, where they are transformers' defaults.
const Family kNestedLlama{
    .model_type = "llama",
    .defaults = R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
                    "num_hidden_layers": 32, "num_attention_heads": 32})",
    .describe = describe_llama,
    .gguf_architecture = "llama"};

}  // namespace

std::string_view llama_name(ModuleName name) {
  static const ModulePaths kNames{
      {ModuleName::embedding, "model.embed_tokens"},
      {AttentionSpec::kNorm, "model.layers.{0}.input_layernorm"},
      {AttentionSpec::kQuery, "model.layers.{0}.self_attn.q_proj"},
      {AttentionSpec::kKey, "model.layers.{0}.self_attn.k_proj"},
      {AttentionSpec::kValue, "model.layers.{0}.self_attn.v_proj"},
      {AttentionSpec::kQueryNorm, "model.layers.{0}.self_attn.q_norm"},
      {AttentionSpec::kKeyNorm, "model.layers.{0}.self_attn.k_norm"},
      {AttentionSpec::kSinks, "model.layers.{0}.self_attn.sinks"},
      {AttentionSpec::kGate, "model.layers.{0}.self_attn.gate_proj"},
      {AttentionSpec::kOutput, "model.layers.{0}.self_attn.o_proj"},
      {MlpSpec::kNorm, "model.layers.{0}.post_attention_layernorm"},
      {MlpSpec::kGate, "model.layers.{0}.mlp.gate_proj"},
      {MlpSpec::kUp, "model.layers.{0}.mlp.up_proj"},
      {MlpSpec::kDown, "model.layers.{0}.mlp.down_proj"},
      {MoeSpec::kRouter, "model.layers.{0}.mlp.gate"},
      {MoeSpec::kExpertGate, "model.layers.{0}.mlp.experts.{1}.gate_proj"},
      {MoeSpec::kExpertUp, "model.layers.{0}.mlp.experts.{1}.up_proj"},
      {MoeSpec::kExpertDown, "model.layers.{0}.mlp.experts.{1}.down_proj"},
      {MoeSpec::kSelectionBias, "model.layers.{0}.mlp.gate.e_score_correction_bias"},
      {MoeSpec::kSharedGate, "model.layers.{0}.mlp.shared_experts.gate_proj"},
      {MoeSpec::kSharedUp, "model.layers.{0}.mlp.shared_experts.up_proj"},
      {MoeSpec::kSharedDown, "model.layers.{0}.mlp.shared_experts.down_proj"},
      {MoeSpec::kSharedOutputGate, "model.layers.{0}.mlp.shared_expert_gate"},
      {ModuleName::final_norm, "model.norm"},
      {ModuleName::head, "lm_head"},
  };
  KBIT_CHECK(kNames.contains(name));
  return kNames.at(name);
}

DecoderSpec describe_without_rope(const Config& config) {
  config.require("is_causal", "true");
  DecoderSpec spec{.vocab_size = config.size("vocab_size"),
                   .hidden_size = config.size("hidden_size"),
                   .max_positions = config.size("max_position_embeddings", 2048),
                   .norm = {.epsilon = config.positive("rms_norm_eps", 1e-6F)},
                   .head = {.tied = config.flag("tie_word_embeddings")}};

  const int heads = config.size("num_attention_heads", std::nullopt, kMaxHeads);
  const AttentionShape shape{heads, config.size("num_key_value_heads", heads),
                             config.size("head_dim", spec.hidden_size / heads, kMaxHeadDim)};
  if (heads % shape.kv_heads != 0) {
    throw config.bad_value("num_key_value_heads", fmt::format("a divisor of {} heads", heads));
  }
  AttentionSpec attention;
  attention.shape = shape;
  attention.scale = static_cast<float>(1 / std::sqrt(shape.head_dim));
  MlpSpec mlp;
  mlp.width = config.size("intermediate_size");
  mlp.activation = read_activation(config);
  spec.layers.assign(config.size("num_hidden_layers", std::nullopt, kMaxLayers),
                     LayerSpec{{attention, mlp}});
  return spec;
}

DecoderSpec describe_with_rope(const Config& config) {
  DecoderSpec spec = describe_without_rope(config);
  use_rope(spec, read_rope(config, spec));
  return spec;
}

void require_silu(const Config& config, const std::string& key) {
  const std::string name = config.get<std::string>(key).value_or("silu");
  if (name != "silu" && name != "swish") throw config.unsupported(key, "silu");
}

void read_attention_bias(DecoderSpec& spec, const Config& config) {
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>()) {
    attention.qkv_bias = attention.output_bias = config.flag("attention_bias");
  }
}

void read_sliding_window(DecoderSpec& spec, const Config& config) {
  if (!config.has("sliding_window")) return;
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>())
    attention.window = config.size("sliding_window");
}

void read_layer_windows(DecoderSpec& spec, const Config& config,
                        const std::function<bool(int layer)>& slides) {
  const auto types = read_layer_types(
      config, spec.layers.size(), {kFullAttention, kSlidingAttention},
      [&](int layer) { return slides(layer) ? kSlidingAttention : kFullAttention; });
  const auto attentions = spec.blocks<AttentionSpec>();
  for (size_t i = 0; i < attentions.size(); ++i) {
    if (types[i] == kSlidingAttention) attentions[i].get().window = config.size("sliding_window");
  }
}

extern const Family kLlama{.model_type = "llama",
                           .architectures = {"LlamaForCausalLM"},
                           .describe = describe_llama,
                           .gguf_architecture = "llama"};

// Idefics3 and SmolVLM.
extern const Wrapper kIdefics3{.model_type = "idefics3",
                               .architectures = {"Idefics3ForConditionalGeneration"},
                               .text_models = {&kNestedLlama},
                               .towers = {"vision_model", "connector"},
                               .body = "model.text_model"};

}  // namespace kbit
