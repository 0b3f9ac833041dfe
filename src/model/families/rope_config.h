#pragma once

#include "model/config.h"
#include "nn/spec.h"

namespace kbit {

struct RopeRules {
  /// Whether `partial_rotary_factor` may restrict RoPE to a part of each head.
  bool partial = false;
  /// Whether the type `yarn` is an old name for `longrope`.
  bool yarn_is_long_rope = false;
  /// Whether `llama_4_scaling_beta` scales the queries by their position.
  bool scales_queries = false;
  /// The size of the heads. With 0, it is that of the first attention block.
  int head_dim = 0;
};

/// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.
RopeSpec read_rope(const Config& config, const DecoderSpec& spec, const RopeRules& rules = {});
/// Reads `rope_config`, an object like `rope_parameters`, with `config` for what it leaves out.
RopeSpec read_rope(const Config& rope_config, const Config& config, const DecoderSpec& spec,
                   const RopeRules& rules = {});
/// Gives `rope_parameters`, whose only keys may be `sliding_attention` and `full_attention`.
Config rope_parameters_by_layer_type(const Config& config);

/// Makes every attention block use this RoPE.
void use_rope(DecoderSpec& spec, RopeSpec rope);
/// Gives the attention blocks one RoPE or the other, by whether they have a sliding window.
void use_ropes(DecoderSpec& spec, RopeSpec full, RopeSpec sliding);
/// Calls `use_ropes` with two objects like `rope_parameters`, each read for the heads of its
/// layers.
void use_rope_by_layer_type(DecoderSpec& spec, const Config& sliding, const Config& full,
                            const Config& config);

}  // namespace kbit
