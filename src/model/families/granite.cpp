// Granite is Llama with constant multipliers on the embeddings, the attention scores, each block's
// output and the logits. Granite 4 has Mamba-2 in most layers, and may add experts to its MLP.
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "model/families/layer_types.h"
#include "model/families/llama.h"
#include "model/families/mamba2_config.h"
#include "model/families/moe_config.h"

namespace kbit {
namespace {

DecoderSpec with_granite_settings(DecoderSpec spec, const Config& config) {
  read_attention_bias(spec, config);
  spec.embedding_scale = config.positive("embedding_multiplier", 1);
  // This takes the place of 1 / sqrt(head_dim).
  for (AttentionSpec& attention : spec.blocks<AttentionSpec>())
    attention.scale = config.positive("attention_multiplier", 1);
  spec.residual_scale = config.positive("residual_multiplier", 1);
  spec.head.scale = 1 / config.positive("logits_scaling", 1);
  return spec;
}

DecoderSpec describe_granite(const Config& config) {
  DecoderSpec spec = with_granite_settings(describe_with_rope(config), config);
  for (MlpSpec& mlp : spec.blocks<MlpSpec>()) mlp.bias = config.flag("mlp_bias");
  return spec;
}

Mamba2Spec read_granite_mamba(const Config& config, int hidden_size) {
  const int width = config.size("mamba_expand", 2, 64) * hidden_size;
  const int heads = config.size("mamba_n_heads");
  if (width % heads != 0 || width / heads > kMaxHeadDim) {
    throw config.bad_value("mamba_n_heads", fmt::format("a divisor of {} with heads of at most {}",
                                                        width, kMaxHeadDim));
  }
  const Json head_dim = config.json().value("mamba_d_head", Json("auto"));
  if (head_dim != "auto" && head_dim != width / heads)
    throw config.bad_value("mamba_d_head", fmt::format("auto or {}", width / heads));
  return read_mamba2(config, width / heads);
}

/// The shared MLP, alone or beside experts like `expert`.
AnyBlockSpec read_granite_feed_forward(const Config& config, const MlpSpec& expert) {
  MlpSpec shared = expert;
  shared.width = config.size("shared_intermediate_size");
  if (config.get<int>("num_local_experts").value_or(0) == 0) return shared;
  MoeSpec moe = read_moe(config, expert, "num_local_experts");
  moe.shared = shared;
  return moe;
}

DecoderSpec describe_granite_hybrid(const Config& config) {
  const auto positions = config.get<std::string>("position_embedding_type").value_or("nope");
  if (positions != "rope" && positions != "nope")
    throw config.unsupported("position_embedding_type", "rope or nope");
  DecoderSpec spec = with_granite_settings(
      positions == "rope" ? describe_with_rope(config) : describe_without_rope(config), config);
  const AnyBlockSpec feed_forward =
      read_granite_feed_forward(config, *spec.layers[0].find<MlpSpec>());
  const auto types =
      read_layer_types(config, spec.layers.size(), {kLinearAttention, kFullAttention},
                       [](int) { return kLinearAttention; });
  for (size_t i = 0; i < types.size(); ++i) {
    if (types[i] == kLinearAttention)
      spec.layers[i].blocks.front() = read_granite_mamba(config, spec.hidden_size);
    spec.layers[i].blocks.back() = feed_forward;
  }
  return spec;
}

}  // namespace

extern const Family kGranite{.model_type = "granite",
                             .architectures = {"GraniteForCausalLM"},
                             .describe = describe_granite,
                             .gguf_architecture = "granite"};

extern const Family kGraniteMoeHybrid{
    .model_type = "granitemoehybrid",
    .architectures = {"GraniteMoeHybridForCausalLM"},
    .defaults = R"({"num_local_experts": 8, "num_experts_per_tok": 2,
                    "shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1,
                    "mamba_d_state": 256, "mamba_d_conv": 4, "mamba_conv_bias": true})",
    .describe = describe_granite_hybrid,
    .names = {{Mamba2Spec::kNorm, "model.layers.{0}.input_layernorm"},
              {Mamba2Spec::kInput, "model.layers.{0}.mamba.in_proj"},
              {Mamba2Spec::kConv, "model.layers.{0}.mamba.conv1d"},
              {Mamba2Spec::kLogRate, "model.layers.{0}.mamba.A_log"},
              {Mamba2Spec::kStepBias, "model.layers.{0}.mamba.dt_bias"},
              {Mamba2Spec::kSkip, "model.layers.{0}.mamba.D"},
              {Mamba2Spec::kGatedNorm, "model.layers.{0}.mamba.norm"},
              {Mamba2Spec::kOutput, "model.layers.{0}.mamba.out_proj"},
              {MlpSpec::kGate, "model.layers.{0}.shared_mlp.input_linear"},
              {MlpSpec::kUp, "model.layers.{0}.shared_mlp.input_linear"},
              {MlpSpec::kDown, "model.layers.{0}.shared_mlp.output_linear"},
              {MoeSpec::kSharedGate, "model.layers.{0}.shared_mlp.input_linear"},
              {MoeSpec::kSharedUp, "model.layers.{0}.shared_mlp.input_linear"},
              {MoeSpec::kSharedDown, "model.layers.{0}.shared_mlp.output_linear"},
              {MoeSpec::kRouter, "model.layers.{0}.block_sparse_moe.router"},
              {MoeSpec::kExpertGate, "model.layers.{0}.block_sparse_moe.experts.{1}.gate_proj"},
              {MoeSpec::kExpertUp, "model.layers.{0}.block_sparse_moe.experts.{1}.up_proj"},
              {MoeSpec::kExpertDown, "model.layers.{0}.block_sparse_moe.experts.{1}.down_proj"}},
    .path_aliases = {{".router", ".router.layer"}},
    .experts = {.saves_stacked = true,
                .stored_up = "input_linear.weight",
                .stored_down = "output_linear.weight"},
    .gguf_architecture = "granitehybrid"};

}  // namespace kbit
