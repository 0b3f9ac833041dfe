#pragma once

#include "model/config.h"
#include "nn/spec.h"

namespace kbit {

struct RotaryRules {
  /// Whether `partial_rotary_factor` may leave some of each head unturned.
  bool partial = false;
  /// Whether the type `yarn` is an old name for `longrope`.
  bool yarn_is_long_rope = false;
};

/// Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`.
RotarySpec read_rotary(const Config& config, const DecoderSpec& spec,
                       const RotaryRules& rules = {});
/// Reads `rope`, an object like `rope_parameters`, with `config` for what it leaves out.
RotarySpec read_rotary(const Config& rope, const Config& config, const DecoderSpec& spec,
                       const RotaryRules& rules = {});

/// Makes `rotary` the rotation of every layer.
void use_rotary(DecoderSpec& spec, RotarySpec rotary);

}  // namespace kbit
