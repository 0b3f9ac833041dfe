// The reward function `exec:COMMAND`.
//
// One child process serves a whole run. For each completion it reads a line with a JSON object: the
// row's columns, `prompt`, `completion` and `completion_ids`. It writes one line for each, in
// order: a number, true, false or null.
#pragma once

#include <string>

#include "train/rewards/reward_set.h"

namespace kbit::train {

/// Splits `command` into words as a shell would, but runs no shell. Throws an Error if the program
/// does not exist. A batch may take `timeout` seconds, where 0 is no limit.
RewardSet::Member child_reward(const std::string& command, double timeout);

}  // namespace kbit::train
