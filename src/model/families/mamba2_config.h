#pragma once

#include "model/config.h"
#include "nn/blocks/mamba2.h"

namespace kbit {

/// Reads a Mamba-2 block whose heads have `head_dim` values. The keys are Granite's:
/// `mamba_n_heads`, `mamba_n_groups`, `mamba_d_state`, `mamba_d_conv`, `mamba_conv_bias`,
/// `mamba_proj_bias`, `time_step_limit` and `hidden_act`. Other families give theirs as aliases.
Mamba2Spec read_mamba2(const Config& config, int head_dim);

}  // namespace kbit
