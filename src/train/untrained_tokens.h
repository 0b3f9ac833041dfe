#pragma once

#include <set>
#include <vector>

#include "kbit/tokenizer.h"
#include "model/plan.h"

namespace kbit::train {

/// Those of `ids` whose rows in the embedding table are zero, or next to it. Base models often
/// leave their chat tokens so. Reads only a few rows.
std::vector<TokenId> untrained_tokens(const ModulePlan& embedding, const std::set<TokenId>& ids);

}  // namespace kbit::train
