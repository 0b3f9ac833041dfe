// Mistral is Llama with a sliding window. Mixtral has a mixture of experts in place of each MLP.
// Ministral 3 scales its queries by their position.
#include "model/families/llama.h"
#include "model/families/moe_config.h"
#include "model/families/rope_config.h"

namespace kbit {
namespace {

DecoderSpec describe_mistral_with(const Config& config, const RopeRules& rules) {
  config.require("layer_types", "null");
  DecoderSpec spec = describe_without_rope(config);
  use_rope(spec, read_rope(config, spec, rules));
  read_sliding_window(spec, config);
  return spec;
}

DecoderSpec describe_mistral(const Config& config) {
  return describe_mistral_with(config, {});
}

DecoderSpec describe_ministral3(const Config& config) {
  return describe_mistral_with(config, {.scales_queries = true});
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

extern const Family kMinistral3{
    .model_type = "ministral3",
    .architectures = {"Ministral3ForCausalLM"},
    .defaults = R"({"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5,
                    "max_position_embeddings": 262144,
                    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16,
                                        "original_max_position_embeddings": 16384, "mscale": 1,
                                        "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}})",
    .describe = describe_ministral3,
    .gguf_architecture = "mistral3"};

extern const Wrapper kMistral3{.model_type = "mistral3",
                               .architectures = {"Mistral3ForConditionalGeneration"},
                               .text_models = {&kMistral, &kMinistral3},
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
