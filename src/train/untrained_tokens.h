// Base models reserve tokens, such as a chat's end token, that pretraining never saw. Their rows in
// the embedding and the head are zero or all alike, so no LoRA on the layers can tell them apart.
#pragma once

#include <set>
#include <vector>

#include "model/adapter/dequantized_rows.h"

namespace kbit::train {

/// Returns the `ids` whose row in `table` is nearly zero or equal to another token's. A `reserved`
/// token also counts if its row is nearly equal to another.
std::vector<TokenId> untrained_tokens(DequantizedRows& table, const ModuleSpec& shape,
                                      const std::set<TokenId>& ids,
                                      const std::set<TokenId>& reserved);

}  // namespace kbit::train
