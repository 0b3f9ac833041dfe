#include "model/families/mamba2_config.h"

#include <tuple>

#include <fmt/format.h>

#include "model/families/llama.h"

namespace kbit {

Mamba2Spec read_mamba2(const Config& config, int head_dim) {
  require_silu(config, "hidden_act");
  Mamba2Spec block;
  block.shape = {.heads = config.size("mamba_n_heads", std::nullopt, kMaxHeads),
                 .key_heads = config.size("mamba_n_groups"),
                 .key_dim = config.size("mamba_d_state", std::nullopt, kMaxHeadDim),
                 .value_dim = head_dim};
  if (block.shape.heads % block.shape.key_heads != 0)
    throw config.bad_value("mamba_n_groups",
                           fmt::format("a divisor of {} heads", block.shape.heads));
  block.taps = config.size("mamba_d_conv", std::nullopt, kMaxConvTaps);
  block.conv_bias = config.flag("mamba_conv_bias");
  block.projection_bias = config.flag("mamba_proj_bias");
  if (const auto limits = config.bounds("time_step_limit"))
    std::tie(block.min_step, block.max_step) = *limits;
  return block;
}

}  // namespace kbit
