// Gemma 4 has Gemma 3's sandwich norms, but they multiply by w, and its attention scores are not
// scaled. Full-attention layers have wider heads, and may take their values from their keys. The
// small models add per-layer embeddings, and their last layers reuse the KV cache of earlier ones.
// One model has experts beside each MLP. `gemma4_unified` has neither those nor the embeddings.
#include <charconv>
#include <map>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "model/families/gemma.h"
#include "model/families/llama.h"
#include "model/families/moe_config.h"
#include "model/families/rope_config.h"
#include "nn/blocks/parallel_moe.h"
#include "nn/blocks/per_layer_embedding.h"

namespace kbit {
namespace {

/// Reads a layer's heads from the keys `head_dim` and `num_key_value_heads`, where they are
/// present.
void read_layer_heads(AttentionShape& shape, const Config& layer) {
  shape.head_dim = layer.size("head_dim", shape.head_dim, kMaxHeadDim);
  shape.kv_heads = layer.size("num_key_value_heads", shape.kv_heads);
  if (shape.heads % shape.kv_heads != 0)
    throw layer.bad_value("num_key_value_heads", fmt::format("a divisor of {} heads", shape.heads));
}

/// transformers saves the heads of the full-attention layers as `per_layer_config`, a map from
/// layer numbers to settings. Published configs have two keys of their own instead.
void read_gemma4_heads(DecoderSpec& spec, const Config& config) {
  const auto attentions = spec.blocks<AttentionSpec>();
  if (!config.json().contains("per_layer_config")) {
    const bool has_own_kv_heads = config.flag("attention_k_eq_v");
    const Config full =
        config.with_aliases({{"head_dim", "global_head_dim"},
                             {"num_key_value_heads", has_own_kv_heads ? "num_global_key_value_heads"
                                                                      : "num_key_value_heads"}});
    for (AttentionSpec& attention : attentions) {
      if (attention.window == 0) read_layer_heads(attention.shape, full);
    }
    return;
  }
  const Config layers = config.section("per_layer_config");
  for (const std::string& number : layers.keys()) {
    size_t index = attentions.size();
    const char* end = number.data() + number.size();
    if (std::from_chars(number.data(), end, index).ptr != end || index >= attentions.size()) {
      throw config.bad_value("per_layer_config",
                             fmt::format("a map from layer numbers below {}", attentions.size()));
    }
    const Config layer = layers.section(number);
    for (const std::string& key : layer.keys()) {
      if (key != "head_dim" && key != "num_key_value_heads") throw layer.unsupported(key, "absent");
    }
    read_layer_heads(attentions[index].get().shape, layer);
  }
  std::map<int, AttentionShape> by_window;
  for (const AttentionSpec& attention : attentions) {
    if (by_window.emplace(attention.window, attention.shape).first->second != attention.shape)
      throw config.unsupported("per_layer_config", "the same for all layers of one type");
  }
}

void read_gemma4_rope(DecoderSpec& spec, const Config& config) {
  constexpr std::string_view kDefault = R"({"sliding_attention": {"rope_theta": 1e4},
      "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25,
                         "rope_theta": 1e6}})";
  config.require("rope_scaling", "null");
  const Config by_type = rope_parameters_by_layer_type(config).with_defaults(kDefault);
  use_rope_by_layer_type(spec, by_type.section("sliding_attention"),
                         by_type.section("full_attention"), config);
}

/// Each of the last `num_kv_shared_layers` reads the last earlier layer of its type.
void read_shared_kv(DecoderSpec& spec, const Config& config) {
  const std::string key = "num_kv_shared_layers";
  if (config.get<int>(key).value_or(0) == 0) return;
  const auto attentions = spec.blocks<AttentionSpec>();
  const auto layers = static_cast<int>(attentions.size());
  const int first_reader = layers - config.size(key, std::nullopt, layers);
  for (int layer = first_reader; layer < layers; ++layer) {
    AttentionSpec& reader = attentions[layer];
    int index = first_reader - 1;
    while (index >= 0 && attentions[index].get().window != reader.window) --index;
    if (index < 0)
      throw config.bad_value(key, "a number that leaves a layer of each type unshared");
    AttentionSpec& source = attentions[index];
    if (!source.kv_side_value) source.kv_side_value = spec.side_values++;
    reader.kv_source = spec.first_state(index);
    reader.kv_side_value = source.kv_side_value;
    if (config.flag("use_double_wide_mlp"))
      spec.layers[layer].blocks.back().as<MlpSpec>()->width *= 2;
  }
}

void read_parallel_experts(DecoderSpec& spec, const Config& config) {
  for (LayerSpec& layer : spec.layers) {
    ParallelMoeSpec block;
    block.mlp = *layer.find<MlpSpec>();
    block.moe = read_moe(config, block.mlp, "num_experts");
    block.moe.expert.width = config.size("moe_intermediate_size");
    block.moe.router_is_linear = block.moe.expert_scales = true;
    layer.blocks.back() = block;
  }
}

void read_per_layer_embeddings(DecoderSpec& spec, const Config& config, Activation activation) {
  const std::string key = "hidden_size_per_layer_input";
  if (config.get<int>(key).value_or(0) == 0) return;
  PerLayerEmbeddingSpec embedding;
  embedding.tokens = config.size("vocab_size_per_layer_input", 262144);
  if (embedding.tokens < spec.vocab_size) {
    throw config.unsupported("vocab_size_per_layer_input",
                             fmt::format("at least the vocabulary's {} tokens", spec.vocab_size));
  }
  embedding.width = config.size(key, std::nullopt, kMaxHeadDim);
  embedding.side_value = spec.side_values++;
  PerLayerInputSpec input;
  input.width = embedding.width;
  input.side_value = embedding.side_value;
  input.activation = activation;
  for (LayerSpec& layer : spec.layers) layer.blocks.emplace_back(input);
  spec.layers[0].blocks.emplace(spec.layers[0].blocks.begin(), embedding);
}

DecoderSpec describe_gemma4_unified(const Config& config) {
  // With "vision", only image tokens see later ones.
  config.require("use_bidirectional_attention", R"("vision")");
  DecoderSpec spec = describe_gemma_layers(config, 6);
  const auto attentions = spec.blocks<AttentionSpec>();
  attentions.back().get().window = 0;
  for (AttentionSpec& attention : attentions) {
    attention.scale = 1;
    attention.qk_norm = QkNorm::per_head;
    attention.value_norm = true;
    attention.value_from_key = attention.window == 0 && config.flag("attention_k_eq_v");
  }
  for (LayerSpec& layer : spec.layers) layer.scales_output = true;
  read_gemma4_heads(spec, config);
  read_gemma4_rope(spec, config);
  read_shared_kv(spec, config);
  return spec;
}

DecoderSpec describe_gemma4(const Config& config) {
  DecoderSpec spec = describe_gemma4_unified(config);
  const Activation activation = spec.layers[0].find<MlpSpec>()->activation;
  if (config.flag("enable_moe_block")) read_parallel_experts(spec, config);
  read_per_layer_embeddings(spec, config, activation);
  return spec;
}

ModulePaths gemma4_names() {
  ModulePaths names = gemma_names();
  names.insert({
      {LayerSpec::kOutputScale, "model.layers.{0}.layer_scalar"},
      {MoeSpec::kRouter, "model.layers.{0}.router.proj"},
      {MoeSpec::kExpertScales, "model.layers.{0}.router.per_expert_scale"},
      {MoeSpec::kExpertGate, "model.layers.{0}.experts.{1}.gate_proj"},
      {MoeSpec::kExpertUp, "model.layers.{0}.experts.{1}.up_proj"},
      {MoeSpec::kExpertDown, "model.layers.{0}.experts.{1}.down_proj"},
      {ParallelMoeSpec::kRouterScale, "model.layers.{0}.router.scale"},
      {ParallelMoeSpec::kMlpOutputNorm, "model.layers.{0}.post_feedforward_layernorm_1"},
      {ParallelMoeSpec::kExpertsNorm, "model.layers.{0}.pre_feedforward_layernorm_2"},
      {ParallelMoeSpec::kExpertsOutputNorm, "model.layers.{0}.post_feedforward_layernorm_2"},
      {PerLayerEmbeddingSpec::kTable, "model.embed_tokens_per_layer"},
      {PerLayerEmbeddingSpec::kProjection, "model.per_layer_model_projection"},
      {PerLayerEmbeddingSpec::kNorm, "model.per_layer_projection_norm"},
      {PerLayerInputSpec::kGate, "model.layers.{0}.per_layer_input_gate"},
      {PerLayerInputSpec::kOutput, "model.layers.{0}.per_layer_projection"},
      {PerLayerInputSpec::kOutputNorm, "model.layers.{0}.post_per_layer_input_norm"},
  });
  return names;
}

}  // namespace

// Published checkpoints keep the key and value modules of layers that share another's KV cache.
extern const Family kGemma4Text{
    .model_type = "gemma4_text",
    .architectures = {"Gemma4ForCausalLM"},
    .keys = {{"hidden_act", "hidden_activation"}, {"num_experts_per_tok", "top_k_experts"}},
    .defaults = R"({"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
                    "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
                    "head_dim": 256, "global_head_dim": 512, "sliding_window": 512,
                    "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
                    "max_position_embeddings": 131072, "hidden_size_per_layer_input": 256})",
    .describe = describe_gemma4,
    .names = gemma4_names(),
    .experts = {.saves_stacked = true},
    .unused = {"k_proj", "v_proj", "k_norm"},
    .gguf_architecture = "gemma4"};

extern const Family kGemma4UnifiedText{
    .model_type = "gemma4_unified_text",
    .architectures = {"Gemma4UnifiedForCausalLM"},
    .keys = {{"hidden_act", "hidden_activation"}},
    .defaults = R"({"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216,
                    "num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4,
                    "head_dim": 256, "global_head_dim": 512, "sliding_window": 1024,
                    "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
                    "max_position_embeddings": 262144})",
    .describe = describe_gemma4_unified,
    .names = gemma4_names(),
    .unused = {"k_proj", "v_proj", "k_norm"},
    .gguf_architecture = "gemma4"};

extern const Wrapper kGemma4{
    .model_type = "gemma4",
    .architectures = {"Gemma4ForConditionalGeneration"},
    .text_models = {&kGemma4Text},
    .towers = {"vision_tower", "audio_tower", "embed_vision", "embed_audio"}};

extern const Wrapper kGemma4Unified{.model_type = "gemma4_unified",
                                    .architectures = {"Gemma4UnifiedForConditionalGeneration"},
                                    .text_models = {&kGemma4UnifiedText},
                                    .towers = {"vision_embedder", "embed_vision", "embed_audio"}};

}  // namespace kbit
