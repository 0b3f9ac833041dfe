#include "model/families/moe_config.h"

#include <algorithm>
#include <vector>

#include <fmt/format.h>

namespace kbit {
namespace {

/// Far above any real model. It bounds the number of modules that a config can ask for.
constexpr int kMaxTotalExperts = 1 << 16;

void read_expert_groups(MoeSpec& moe, const Config& config) {
  RouterParams& routing = moe.routing;
  routing.groups = config.size("n_group", 1, kMaxExpertGroups);
  routing.top_groups = config.size("topk_group", 1, routing.groups);
  const int size = moe.experts / routing.groups;
  if (moe.experts % routing.groups != 0 || (routing.limits_groups() && size < 2)) {
    throw config.bad_value(
        "n_group", fmt::format("a divisor of {} experts that leaves two in a group", moe.experts));
  }
  if (routing.top_k > routing.top_groups * size) {
    throw config.bad_value(
        "num_experts_per_tok",
        fmt::format("at most the {} experts of topk_group groups", routing.top_groups * size));
  }
}

std::vector<std::string> read_mlp_layer_types(const Config& config, int layers) {
  std::vector<std::string> types(layers, "sparse");
  if (!config.has("mlp_layer_types")) {
    const int dense = config.get<int>("first_k_dense_replace").value_or(0);
    std::fill_n(types.begin(), std::clamp(dense, 0, layers), "dense");
    return types;
  }
  types = config.list<std::string>("mlp_layer_types");
  const auto is_known = [](const std::string& type) { return type == "dense" || type == "sparse"; };
  if (std::ssize(types) == layers && std::ranges::all_of(types, is_known)) return types;
  throw config.bad_value("mlp_layer_types",
                         fmt::format("a list of {} types, each dense or sparse", layers));
}

}  // namespace

MoeSpec read_moe(const Config& config, const MlpSpec& expert, const std::string& count_key) {
  MoeSpec moe;
  moe.expert = expert;
  const int layers = config.size("num_hidden_layers", 1);
  moe.experts = config.size(count_key, std::nullopt, kMaxTotalExperts / layers);
  moe.routing.top_k = config.size("num_experts_per_tok", std::nullopt, moe.experts);
  return moe;
}

void use_qwen_moe_layers(DecoderSpec& spec, const Config& config, MoeSpec moe) {
  moe.routing.renormalize = config.flag("norm_topk_prob");
  const auto dense = config.list<int>("mlp_only_layers");
  const int step = config.size("decoder_sparse_step", 1);
  for (int i = 0; i < std::ssize(spec.layers); ++i) {
    if ((i + 1) % step == 0 && std::ranges::count(dense, i) == 0)
      spec.layers[i].blocks.back() = moe;
  }
}

MoeSpec read_sigmoid_moe(const Config& config, const MlpSpec& mlp) {
  // The first releases of these models have keys for other routers, which transformers ignores.
  config.require("scoring_func", R"("sigmoid")");
  config.require("topk_method", R"("noaux_tc")");
  MoeSpec moe = read_moe(
      config, mlp, config.has("num_local_experts") ? "num_local_experts" : "n_routed_experts");
  moe.expert.width = config.size("moe_intermediate_size");
  moe.expert.bias = false;
  moe.selection_bias = true;
  moe.routing.score = RouterScore::sigmoid;
  moe.routing.renormalize =
      config.with_defaults(R"({"norm_topk_prob": true})").flag("norm_topk_prob");
  moe.routing.scale = config.positive("routed_scaling_factor", 1);
  read_expert_groups(moe, config);
  return moe;
}

void read_deepseek_moe_layers(DecoderSpec& spec, const Config& config) {
  config.require("moe_layer_freq", "1");
  MoeSpec moe = read_sigmoid_moe(config, *spec.layers[0].find<MlpSpec>());
  moe.shared = moe.expert;
  moe.shared->width *= config.size("n_shared_experts", 1, 64);
  const auto types = read_mlp_layer_types(config, static_cast<int>(spec.layers.size()));
  for (size_t i = 0; i < types.size(); ++i) {
    if (types[i] == "sparse") spec.layers[i].blocks.back() = moe;
  }
}

}  // namespace kbit
