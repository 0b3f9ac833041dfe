#pragma once

#include "model/config.h"
#include "nn/spec.h"

namespace kbit {

struct RopeRules {
  /// Whether `partial_rotary_factor` may restrict RoPE to a part of each head.
  bool partial = false;
  /// Whether the type `yarn` is an old name for `longrope`.
  bool yarn_is_long_rope = false;
};

/// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.
RopeSpec read_rope(const Config& config, const DecoderSpec& spec, const RopeRules& rules = {});
/// Reads `rope_config`, an object like `rope_parameters`, with `config` for what it leaves out.
RopeSpec read_rope(const Config& rope_config, const Config& config, const DecoderSpec& spec,
                   const RopeRules& rules = {});

/// Makes every attention block use this RoPE.
void use_rope(DecoderSpec& spec, RopeSpec rope);

}  // namespace kbit
