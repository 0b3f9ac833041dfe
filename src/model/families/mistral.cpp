// Mistral is Llama with a sliding window. Mixtral has a mixture of experts in place of each MLP.
#include "model/families/llama.h"
#include "model/families/moe_config.h"

namespace kbit {
namespace {

DecoderSpec describe_mistral(const Config& config) {
  config.require("layer_types", "null");
  DecoderSpec spec = describe_with_rope(config);
  read_sliding_window(spec, config);
  return spec;
}

DecoderSpec describe_mixtral(const Config& config) {
  DecoderSpec spec = describe_mistral(config);
  const MoeSpec moe = read_moe(config, *spec.layers[0].find<MlpSpec>(), "num_local_experts");
  for (LayerSpec& layer : spec.layers) layer.blocks.back() = moe;
  return spec;
}

}  // namespace

extern const Family kMistral{.model_type = "mistral",
                             .architectures = {"MistralForCausalLM"},
                             .defaults = R"({"num_key_value_heads": 8, "sliding_window": 4096,
                    "max_position_embeddings": 131072})",
                             .describe = describe_mistral,
                             .gguf_architecture = "llama"};

extern const Wrapper kMistral3{.model_type = "mistral3",
                               .architectures = {"Mistral3ForConditionalGeneration"},
                               .text_models = {&kMistral},
                               .towers = {"vision_tower", "multi_modal_projector"},
                               .ties_head = true};

extern const Family kMixtral{
    .model_type = "mixtral",
    .architectures = {"MixtralForCausalLM"},
    .defaults = R"({"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
                    "num_local_experts": 8, "num_experts_per_tok": 2,
                    "max_position_embeddings": 131072})",
    .describe = describe_mixtral,
    .names = {{MoeSpec::kRouter, "model.layers.{0}.block_sparse_moe.gate"},
              {MoeSpec::kExpertGate, "model.layers.{0}.block_sparse_moe.experts.{1}.w1"},
              {MoeSpec::kExpertUp, "model.layers.{0}.block_sparse_moe.experts.{1}.w3"},
              {MoeSpec::kExpertDown, "model.layers.{0}.block_sparse_moe.experts.{1}.w2"}},
    .path_aliases = {{"block_sparse_moe", "mlp"}},
    .experts = {.peft_targets_by_module_name = true, .renamed_block = {"block_sparse_moe", "mlp"}},
    .gguf_architecture = "llama"};

}  // namespace kbit
