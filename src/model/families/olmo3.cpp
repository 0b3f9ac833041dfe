// OLMo 3 normalizes each block's output instead of its input, and its QK-norm spans all heads.
// Three layers in four have a sliding window, and RoPE scaling applies only to the others.
#include <nlohmann/json.hpp>

#include "model/families/gemma.h"
#include "model/families/llama.h"
#include "model/families/rope_config.h"

namespace kbit {
namespace {

DecoderSpec describe_olmo3(const Config& config) {
  DecoderSpec spec = describe_without_rope(config);
  spec.norm.on_outputs = true;
  for (const ModuleName name : {AttentionSpec::kNorm, MlpSpec::kNorm})
    spec.norm.overrides[name].absent = true;
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>())
    attention.qk_norm = QkNorm::all_heads;
  read_attention_bias(spec, config);
  read_layer_windows(spec, config, [](int layer) { return (layer + 1) % 4 != 0; });
  const Config by_type = rope_parameters_by_layer_type(config);
  const Config full =
      config.section("rope_scaling").with_defaults(by_type.section("full_attention").json().dump());
  use_rope_by_layer_type(spec, by_type.section("sliding_attention"), full, config);
  return spec;
}

}  // namespace

extern const Family kOlmo3{
    .model_type = "olmo3",
    .architectures = {"Olmo3ForCausalLM"},
    .defaults = R"({"rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096})",
    .describe = describe_olmo3,
    .names = gemma_names(),
    .gguf_architecture = "olmo2"};

}  // namespace kbit
