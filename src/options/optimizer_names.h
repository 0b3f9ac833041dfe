#pragma once

#include <array>

namespace kbit::options {

/// The values of --optim.
inline constexpr std::array kOptimizerNames{
    "adamw_torch",          "adamw_torch_fused",   "adamw_8bit", "adamw_bnb_8bit",
    "paged_adamw_32bit",    "paged_adamw_8bit",    "lion_32bit", "lion_8bit",
    "paged_lion_32bit",     "paged_lion_8bit",     "ademamix",   "ademamix_8bit",
    "paged_ademamix_32bit", "paged_ademamix_8bit", "rmsprop",    "rmsprop_bnb",
    "rmsprop_bnb_32bit",    "rmsprop_bnb_8bit",    "sgd",        "adagrad"};

}  // namespace kbit::options
