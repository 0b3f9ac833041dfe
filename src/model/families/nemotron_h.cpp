// Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention without RoPE, an MLP, or a
// mixture of experts with a sigmoid router. MLPs and experts have a squared ReLU and no gate.
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/format.h>

#include "model/families/layer_types.h"
#include "model/families/llama.h"
#include "model/families/mamba2_config.h"
#include "model/families/moe_config.h"

namespace kbit {
namespace {

constexpr const char* kPatternKey = "hybrid_override_pattern";

/// The layer types that older configs give as a letter each.
std::vector<std::string_view> types_of_pattern(const Config& config) {
  static const std::map<char, std::string_view> kTypes{
      {'M', kLinearAttention}, {'*', kFullAttention}, {'-', "mlp"}, {'E', "moe"}};
  std::vector<std::string_view> types;
  for (const char letter : config.get<std::string>(kPatternKey).value_or("")) {
    if (!kTypes.contains(letter)) throw config.unsupported(kPatternKey, "made of M, *, - and E");
    types.push_back(kTypes.at(letter));
  }
  return types;
}

Mamba2Spec read_nemotron_mamba(const Config& config) {
  std::map<std::string, std::string> keys{{"mamba_n_heads", "mamba_num_heads"},
                                          {"mamba_d_state", "ssm_state_size"},
                                          {"mamba_proj_bias", "use_bias"},
                                          {"hidden_act", "mamba_hidden_act"}};
  // The older spellings of these keys win, as they do in transformers.
  if (!config.has("mamba_n_groups")) keys["mamba_n_groups"] = "n_groups";
  if (!config.has("mamba_d_conv")) keys["mamba_d_conv"] = "conv_kernel";
  if (!config.has("mamba_conv_bias")) keys["mamba_conv_bias"] = "use_conv_bias";
  if (config.has("mamba_dt_limit")) keys["time_step_limit"] = "mamba_dt_limit";
  return read_mamba2(config.with_aliases(keys), config.size("mamba_head_dim", 64, kMaxHeadDim));
}

MoeSpec read_nemotron_moe(const Config& config, MlpSpec mlp) {
  config.require("n_shared_experts", "1");
  MoeSpec moe = read_sigmoid_moe(config, mlp);
  mlp.width = config.size("moe_shared_expert_intermediate_size");
  moe.shared = mlp;
  if (config.has("moe_latent_size")) {
    moe.latent_size = config.size("moe_latent_size");
    moe.latent_bias = mlp.bias;
  }
  return moe;
}

DecoderSpec describe_nemotron_h(const Config& given) {
  given.require("attention_bias", "false");
  given.require("sliding_window", "null");
  const bool is_listed = given.has("layer_types");
  const auto pattern = is_listed ? std::vector<std::string_view>() : types_of_pattern(given);
  const size_t layers = is_listed ? given.list<std::string>("layer_types").size() : pattern.size();
  // transformers leaves the number of layers out of the configs that it saves.
  const Config config = given.with_defaults(fmt::format(R"({{"num_hidden_layers": {}}})", layers));
  DecoderSpec spec = describe_without_rope(config);
  if (spec.layers.size() != layers) {
    throw config.bad_value(is_listed ? "layer_types" : kPatternKey,
                           fmt::format("a type for each of {} layers", spec.layers.size()));
  }

  const AttentionSpec attention = *spec.layers[0].find<AttentionSpec>();
  MlpSpec mlp = *spec.layers[0].find<MlpSpec>();
  mlp.gated = false;
  mlp.bias = config.flag("mlp_bias");
  const auto block_of = [&](const std::string& type) -> AnyBlockSpec {
    if (type == kLinearAttention) return read_nemotron_mamba(config);
    if (type == kFullAttention) return attention;
    if (type == "mlp") return mlp;
    return read_nemotron_moe(config, mlp);
  };
  const auto types =
      read_layer_types(config, layers, {kLinearAttention, kFullAttention, "mlp", "moe"},
                       [&](int layer) { return pattern[layer]; });
  for (size_t i = 0; i < layers; ++i) spec.layers[i].blocks = {block_of(types[i])};
  return spec;
}

}  // namespace

extern const Family kNemotronH{
    .model_type = "nemotron_h",
    .architectures = {"NemotronHForCausalLM"},
    .keys = {{"rms_norm_eps", "layer_norm_epsilon"},
             {"hidden_act", "mlp_hidden_act"},
             {"layer_types", "layers_block_type"}},
    .defaults = R"({"hybrid_override_pattern": "ME*-", "num_key_value_heads": 8, "head_dim": 128,
                    "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5,
                    "intermediate_size": 21504, "mlp_hidden_act": "relu2", "mamba_num_heads": 128,
                    "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4, "use_conv_bias": true,
                    "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
                    "norm_topk_prob": true, "routed_scaling_factor": 1,
                    "moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688})",
    .describe = describe_nemotron_h,
    .names = {{ModuleName::embedding, "model.embeddings"},
              {Mamba2Spec::kNorm, "model.layers.{0}.norm"},
              {Mamba2Spec::kInput, "model.layers.{0}.mixer.in_proj"},
              {Mamba2Spec::kConv, "model.layers.{0}.mixer.conv1d"},
              {Mamba2Spec::kLogRate, "model.layers.{0}.mixer.A_log"},
              {Mamba2Spec::kStepBias, "model.layers.{0}.mixer.dt_bias"},
              {Mamba2Spec::kSkip, "model.layers.{0}.mixer.D"},
              {Mamba2Spec::kGatedNorm, "model.layers.{0}.mixer.norm"},
              {Mamba2Spec::kOutput, "model.layers.{0}.mixer.out_proj"},
              {AttentionSpec::kNorm, "model.layers.{0}.norm"},
              {AttentionSpec::kQuery, "model.layers.{0}.mixer.q_proj"},
              {AttentionSpec::kKey, "model.layers.{0}.mixer.k_proj"},
              {AttentionSpec::kValue, "model.layers.{0}.mixer.v_proj"},
              {AttentionSpec::kOutput, "model.layers.{0}.mixer.o_proj"},
              {MlpSpec::kNorm, "model.layers.{0}.norm"},
              {MlpSpec::kUp, "model.layers.{0}.mixer.up_proj"},
              {MlpSpec::kDown, "model.layers.{0}.mixer.down_proj"},
              {MoeSpec::kRouter, "model.layers.{0}.mixer.gate"},
              {MoeSpec::kSelectionBias, "model.layers.{0}.mixer.gate.e_score_correction_bias"},
              {MoeSpec::kExpertUp, "model.layers.{0}.mixer.experts.{1}.up_proj"},
              {MoeSpec::kExpertDown, "model.layers.{0}.mixer.experts.{1}.down_proj"},
              {MoeSpec::kSharedUp, "model.layers.{0}.mixer.shared_experts.up_proj"},
              {MoeSpec::kSharedDown, "model.layers.{0}.mixer.shared_experts.down_proj"},
              {MoeSpec::kLatentDown, "model.layers.{0}.mixer.fc1_latent_proj"},
              {MoeSpec::kLatentUp, "model.layers.{0}.mixer.fc2_latent_proj"},
              {ModuleName::final_norm, "model.norm_f"}},
    .path_aliases = {{"model.", "backbone."}},
    .mtp = "mtp",
    .keep_in_fp32 = {MoeSpec::kRouter},
    .refused_targets = {"out_proj"},
    .gguf_architecture = "nemotron_h"};

}  // namespace kbit
