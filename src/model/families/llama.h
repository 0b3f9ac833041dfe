// Llama is the baseline. The other families start from it and state their differences.
#pragma once

#include <functional>
#include <string>

#include "model/families/families.h"
#include "nn/blocks/attention.h"
#include "nn/blocks/mlp.h"
#include "nn/blocks/moe.h"

namespace kbit {

// These limits are far above any real model, and keep sizes computed from a config from
// overflowing.
inline constexpr int kMaxHeads = 4096;
inline constexpr int kMaxHeadDim = 4096;

std::string_view llama_name(ModuleName name);

/// Llama's layers, each attention and a gated MLP, without biases or RoPE.
DecoderSpec describe_without_rope(const Config& config);
/// Llama's layers without biases, with RoPE on whole heads.
DecoderSpec describe_with_rope(const Config& config);

/// Refuses the model if `key` names another activation than SiLU.
void require_silu(const Config& config, const std::string& key);
/// Gives all four projections of attention a bias, if `attention_bias` says so.
void read_attention_bias(DecoderSpec& spec, const Config& config);
/// Gives every layer the `sliding_window`, if there is one.
void read_sliding_window(DecoderSpec& spec, const Config& config);
/// Gives the `sliding_window` to the layers that `layer_types` marks. Without that key, `slides`
/// chooses them.
void read_layer_windows(DecoderSpec& spec, const Config& config,
                        const std::function<bool(int layer)>& slides);

}  // namespace kbit
