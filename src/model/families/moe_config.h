// Reads the config keys that the mixtures of experts have in common.
#pragma once

#include <string>

#include "model/config.h"
#include "nn/blocks/moe.h"
#include "nn/spec.h"

namespace kbit {

/// A softmax router over experts like `expert`. `count_key` gives their number, and
/// `num_experts_per_tok` the top k.
MoeSpec read_moe(const Config& config, const MlpSpec& expert, const std::string& count_key);

/// Replaces the MLP that ends every `decoder_sparse_step`-th layer by `moe`, except in
/// `mlp_only_layers`. Also reads `norm_topk_prob`.
void use_qwen_moe_layers(DecoderSpec& spec, const Config& config, MoeSpec moe);

/// DeepSeek-V3's sigmoid router with its selection bias, over experts like `mlp` of the width
/// `moe_intermediate_size`. Reads `n_routed_experts`, `n_group`, `topk_group`, `norm_topk_prob` and
/// `routed_scaling_factor`. The result has no shared expert.
MoeSpec read_sigmoid_moe(const Config& config, const MlpSpec& mlp);

/// Replaces the MLP that ends each layer by that mixture, with `n_shared_experts` shared experts.
/// The layers that `mlp_layer_types` calls dense keep their MLP, or without that key the first
/// `first_k_dense_replace` layers.
void read_deepseek_moe_layers(DecoderSpec& spec, const Config& config);

}  // namespace kbit
