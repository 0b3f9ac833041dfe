// Granite without experts or Mamba layers: Llama with constant multipliers on the embeddings, the
// attention scores, each block's output and the logits.
#include "model/families/llama.h"

namespace kbit {
namespace {

DecoderSpec describe_granite(const Config& config) {
  DecoderSpec spec = describe_with_rope(config);
  read_attention_bias(spec, config);
  for (MlpSpec& mlp : spec.blocks<MlpSpec>()) mlp.bias = config.flag("mlp_bias");
  spec.embedding_scale = config.positive("embedding_multiplier", 1);
  // This takes the place of 1 / sqrt(head_dim).
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>())
    attention.scale = config.positive("attention_multiplier", 1);
  spec.residual_scale = config.positive("residual_multiplier", 1);
  spec.head.scale = 1 / config.positive("logits_scaling", 1);
  return spec;
}

}  // namespace

extern const Family kGranite{.model_type = "granite",
                             .architectures = {"GraniteForCausalLM"},
                             .describe = describe_granite,
                             .gguf_architecture = "granite"};

}  // namespace kbit
