// Qwen2 and 2.5 are Llama with biases on Q, K and V. Qwen3 has QK-norm instead, and Qwen3-MoE has a
// mixture of experts in some or all layers. The text models of Qwen2.5-VL and Qwen3-VL are Qwen2
// and Qwen3.
#include "model/families/llama.h"
#include "model/families/moe_config.h"

namespace kbit {
namespace {

DecoderSpec describe_qwen(const Config& config) {
  DecoderSpec spec = describe_with_rope(config);
  const bool slides = config.flag("use_sliding_window") && config.has("sliding_window");
  const int first = config.get<int>("max_window_layers").value_or(28);
  read_layer_windows(spec, config, [&](int layer) { return slides && layer >= first; });
  return spec;
}

DecoderSpec describe_qwen2(const Config& config) {
  DecoderSpec spec = describe_qwen(config);
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>()) attention.qkv_bias = true;
  return spec;
}

DecoderSpec with_qwen3_attention(DecoderSpec spec, const Config& config) {
  read_attention_bias(spec, config);
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>())
    attention.qk_norm = QkNorm::per_head;
  return spec;
}

DecoderSpec describe_qwen3(const Config& config) {
  return with_qwen3_attention(describe_qwen(config), config);
}

DecoderSpec describe_qwen3_moe(const Config& config) {
  DecoderSpec spec = with_qwen3_attention(describe_with_rope(config), config);
  const bool slides = config.flag("use_sliding_window") && config.has("sliding_window");
  read_layer_windows(spec, config, [&](int) { return slides; });
  MoeSpec moe = read_moe(config, *spec.layers[0].find<MlpSpec>(),
                         config.has("num_local_experts") ? "num_local_experts" : "num_experts");
  moe.expert.width = config.size("moe_intermediate_size");
  use_qwen_moe_layers(spec, config, moe);
  return spec;
}

// These two have no causal LM class, and so exist only inside their wrappers.
const Family kQwen25VlText{
    .model_type = "qwen2_5_vl_text",
    .defaults = R"({"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
                    "sliding_window": 4096, "max_window_layers": 80,
                    "max_position_embeddings": 32768})",
    .describe = describe_qwen2,
    .gguf_architecture = "qwen2"};

const Family kQwen3VlText{
    .model_type = "qwen3_vl_text",
    .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "rope_theta": 5e5,
                    "max_position_embeddings": 128000})",
    .describe = describe_qwen3,
    .gguf_architecture = "qwen3"};

}  // namespace

extern const Family kQwen2{.model_type = "qwen2",
                           .architectures = {"Qwen2ForCausalLM"},
                           .defaults = R"({"num_key_value_heads": 32, "sliding_window": 4096,
                    "max_position_embeddings": 32768})",
                           .describe = describe_qwen2,
                           .gguf_architecture = "qwen2"};

extern const Family kQwen3{
    .model_type = "qwen3",
    .architectures = {"Qwen3ForCausalLM"},
    .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096,
                    "max_position_embeddings": 32768})",
    .describe = describe_qwen3,
    .gguf_architecture = "qwen3"};

extern const Family kQwen3Moe{
    .model_type = "qwen3_moe",
    .architectures = {"Qwen3MoeForCausalLM"},
    .defaults = R"({"num_key_value_heads": 4, "sliding_window": 4096, "intermediate_size": 6144,
                    "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
                    "max_position_embeddings": 32768})",
    .describe = describe_qwen3_moe,
    .experts = {.peft_targets_by_module_name = true},
    .gguf_architecture = "qwen3moe"};

extern const Wrapper kQwen25Vl{.model_type = "qwen2_5_vl",
                               .architectures = {"Qwen2_5_VLForConditionalGeneration"},
                               .text_models = {&kQwen25VlText},
                               .towers = {"visual"}};

extern const Wrapper kQwen3Vl{.model_type = "qwen3_vl",
                              .architectures = {"Qwen3VLForConditionalGeneration"},
                              .text_models = {&kQwen3VlText},
                              .towers = {"visual"}};

}  // namespace kbit
