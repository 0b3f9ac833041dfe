#pragma once

#include <string>
#include <vector>

#include "train/data/dataset.h"

namespace kbit::train {

/// Returns the tokens that end a rollout: those at which the model stops when it is served, the
/// user's `eos_token`, and for chats the template's end of turn, as in TRL.
std::vector<TokenId> rollout_stop_ids(const ModelText& text, const std::string& eos_token,
                                      bool has_chats);

}  // namespace kbit::train
