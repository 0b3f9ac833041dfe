// The reward functions that kbit provides.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "train/rewards/reward_set.h"

namespace kbit::train {

/// Whether `spelling` names one of these functions, whatever its argument.
bool is_built_in_reward(const std::string& spelling);
/// Makes the function that `spelling` names, such as "f1" or "max_length:64". Throws an Error if
/// there is none, or if its argument is bad. `timeout` is the time limit of a child process.
RewardSet::Member built_in_reward(const std::string& spelling, double timeout);

/// Whether one of `columns` holds reference answers.
bool has_reference_column(std::span<const std::string> columns);
/// Returns the reference answer that the built-in functions use, as text, if the row has one.
std::optional<std::string> reference_text(const RewardInput& input);

}  // namespace kbit::train
