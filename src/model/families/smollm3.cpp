// SmolLM3: Llama with some NoPE layers, whose attention has no position encoding.
#include <vector>

#include <fmt/format.h>

#include "model/families/llama.h"

namespace kbit {
namespace {

DecoderSpec describe_smollm3(const Config& config) {
  DecoderSpec spec = describe_with_rope(config);
  read_attention_bias(spec, config);
  for (MlpSpec& mlp : spec.blocks<MlpSpec>()) mlp.bias = config.flag("mlp_bias");

  // Despite its name, this list has a 1 for each layer with RoPE.
  const auto listed = config.get<std::vector<int>>("no_rope_layers");
  if (listed && listed->size() < spec.layers.size()) {
    throw config.bad_value("no_rope_layers",
                           fmt::format("a 0 or 1 for each of {} layers", spec.layers.size()));
  }
  const auto is_nope = [&](int layer) {
    return listed ? (*listed)[layer] == 0
                  : (layer + 1) % config.size("no_rope_layer_interval", 4) == 0;
  };
  int index = 0;
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>()) {
    if (is_nope(index++)) attention.rope.reset();
  }
  const bool slides = config.flag("use_sliding_window") && config.has("sliding_window");
  read_layer_windows(spec, config, [&](int layer) { return slides && is_nope(layer); });
  return spec;
}

}  // namespace

extern const Family kSmolLm3{
    .model_type = "smollm3",
    .architectures = {"SmolLM3ForCausalLM"},
    .defaults = R"({"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true,
                    "max_position_embeddings": 32768})",
    .describe = describe_smollm3,
    .gguf_architecture = "smollm3"};

}  // namespace kbit
