// Gemma 2 and 3: Llama with scaled embeddings, sandwich norms that multiply by 1 + w, and sliding
// windows in some layers. Gemma 2 softcaps its attention scores and logits. Gemma 3 has QK-norm,
// and other RoPE settings in its sliding-window layers.
#include "model/families/gemma.h"

#include <cmath>

#include <nlohmann/json.hpp>

#include "model/families/llama.h"
#include "model/families/rope_config.h"

namespace kbit {

DecoderSpec describe_gemma_layers(const Config& config, int pattern) {
  if (!config.has("hidden_act")) throw config.bad_value("hidden_act", "an activation");
  DecoderSpec spec = describe_without_rope(config);
  spec.embedding_scale = std::sqrt(static_cast<float>(spec.hidden_size));
  spec.norm.on_outputs = true;
  if (config.has("final_logit_softcapping"))
    spec.head.softcap = config.positive("final_logit_softcapping");
  read_attention_bias(spec, config);
  read_layer_windows(spec, config, [&](int layer) { return (layer + 1) % pattern != 0; });
  return spec;
}

ModulePaths gemma_names() {
  return {{AttentionSpec::kOutputNorm, "model.layers.{0}.post_attention_layernorm"},
          {MlpSpec::kNorm, "model.layers.{0}.pre_feedforward_layernorm"},
          {MlpSpec::kOutputNorm, "model.layers.{0}.post_feedforward_layernorm"}};
}

namespace {

DecoderSpec describe_gemma(const Config& config, int pattern) {
  config.require("use_bidirectional_attention", "false");
  DecoderSpec spec = describe_gemma_layers(config, pattern);
  spec.norm.weight_offset = 1;
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>())
    attention.scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256));
  return spec;
}

DecoderSpec describe_gemma2(const Config& config) {
  DecoderSpec spec = describe_gemma(config, 2);
  use_rope(spec, read_rope(config, spec));
  if (!config.has("attn_logit_softcapping")) return spec;
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>())
    attention.softcap = config.positive("attn_logit_softcapping");
  return spec;
}

DecoderSpec describe_gemma3(const Config& config) {
  config.require("attn_logit_softcapping", "null");
  DecoderSpec spec = describe_gemma(config, config.size("sliding_window_pattern", 6));
  const Config by_type = config.section("rope_parameters");
  const Config global =
      config.section("rope_scaling").with_defaults(by_type.section("full_attention").json().dump());
  use_ropes(spec, read_rope(global, config, spec),
            read_rope(by_type.section("sliding_attention"),
                      config.with_aliases({{"rope_theta", "rope_local_base_freq"}}), spec));
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>())
    attention.qk_norm = QkNorm::per_head;
  return spec;
}

constexpr std::string_view kGemma3Defaults = R"({
    "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "rope_theta": 1e6,
    "max_position_embeddings": 131072})";

}  // namespace

extern const Family kGemma2{
    .model_type = "gemma2",
    .architectures = {"Gemma2ForCausalLM"},
    .keys = {{"hidden_act", "hidden_activation"}},
    .defaults = R"({"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                    "sliding_window": 4096, "hidden_activation": "gelu_pytorch_tanh",
                    "tie_word_embeddings": true, "attn_logit_softcapping": 50,
                    "final_logit_softcapping": 30, "max_position_embeddings": 8192})",
    .describe = describe_gemma2,
    .names = gemma_names(),
    .gguf_architecture = "gemma2"};

extern const Family kGemma3Text{.model_type = "gemma3_text",
                                .architectures = {"Gemma3ForCausalLM"},
                                .keys = {{"hidden_act", "hidden_activation"}},
                                .defaults = kGemma3Defaults,
                                .describe = describe_gemma3,
                                .names = gemma_names(),
                                .gguf_architecture = "gemma3"};

extern const Wrapper kGemma3{.model_type = "gemma3",
                             .architectures = {"Gemma3ForConditionalGeneration"},
                             .text_models = {&kGemma3Text},
                             .towers = {"vision_tower", "multi_modal_projector"}};

}  // namespace kbit
