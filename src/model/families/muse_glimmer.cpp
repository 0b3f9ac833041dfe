// Muse Glimmer has Gemma's sandwich norms, normalized embeddings, a QK-norm without weights and a
// gate on the attention's output. Every fourth layer, counted back from the last, has full
// attention and no RoPE. Its logits are scaled and then softcapped.
#include <string>
#include <vector>

#include "model/families/gemma.h"
#include "model/families/llama.h"
#include "model/families/rope_config.h"

namespace kbit {
namespace {

bool is_muse_sliding_layer(const DecoderSpec& spec, int layer) {
  return (std::ssize(spec.layers) - 1 - layer) % 4 != 0;
}

/// A layer has RoPE unless its entry in `layer_rope_theta` is 0.
void read_muse_nope_layers(DecoderSpec& spec, const Config& config) {
  const std::string key = "layer_rope_theta";
  const auto thetas = config.get<std::vector<float>>(key);
  if (thetas && thetas->size() != spec.layers.size())
    throw config.bad_value(key, fmt::format("a list of {} numbers", spec.layers.size()));
  const float theta = spec.ropes[0].theta;
  const auto attentions = spec.blocks<AttentionSpec>();
  for (int i = 0; i < std::ssize(attentions); ++i) {
    if (thetas && (*thetas)[i] != 0 && (*thetas)[i] != theta)
      throw config.unsupported(key, fmt::format("0 or the rope_theta of {} in each layer", theta));
    if (thetas ? (*thetas)[i] == 0 : !is_muse_sliding_layer(spec, i))
      attentions[i].get().rope.reset();
  }
}

DecoderSpec describe_muse_glimmer(const Config& config) {
  DecoderSpec spec = describe_with_rope(config);
  spec.normalizes_embeddings = true;
  spec.norm.on_outputs = true;
  spec.norm.weight_offset = 1;
  spec.norm.overrides[ModuleName::final_norm].weight_offset = 0;
  for (const ModuleName name : {AttentionSpec::kOutputNorm, MlpSpec::kOutputNorm})
    spec.norm.overrides[name].epsilon = config.positive("post_norm_eps", 1e-8F);
  spec.head.scale = config.positive("output_multiplier", 0.19611613513818404F);
  spec.head.softcap = config.positive("final_logit_softcapping", 20);
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>()) {
    attention.scale *= config.positive("qk_scale_factor", 3.87F);
    attention.qk_norm = QkNorm::weightless;
    attention.gate = OutputGate::per_channel;
  }
  read_attention_bias(spec, config);
  read_layer_windows(spec, config, [&](int layer) { return is_muse_sliding_layer(spec, layer); });
  read_muse_nope_layers(spec, config);
  return spec;
}

// transformers has no causal LM class for the text model alone.
const Family kMuseGlimmerText{
    .model_type = "muse_glimmer_text",
    .keys = {{"hidden_act", "hidden_activation"}},
    .defaults = R"({"vocab_size": 202048, "hidden_size": 6656, "intermediate_size": 19968,
                    "num_hidden_layers": 52, "num_attention_heads": 32, "num_key_value_heads": 2,
                    "head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": 2048,
                    "max_position_embeddings": 131072})",
    .describe = describe_muse_glimmer,
    .names = gemma_names(),
    .gguf_architecture = "muse-glimmer"};

}  // namespace

extern const Wrapper kMuseGlimmer{
    .model_type = "muse_glimmer",
    .architectures = {"MuseGlimmerForConditionalGeneration"},
    .text_models = {&kMuseGlimmerText},
    .towers = {"vision_tower", "vision_adapter", "vision_projection"}};

}  // namespace kbit
