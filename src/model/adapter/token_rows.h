// PEFT's trainable tokens: single rows of the embedding and the head that an adapter replaces.
#pragma once

#include <vector>

#include "model/adapter/peft_adapter.h"

namespace kbit {

/// Adds the tensors that the config's `trainable_token_indices` asks for. As in PEFT, a tied head
/// shares the embedding's rows unless it has another list.
void list_token_rows(AdapterPlan& plan, const std::vector<Site>& sites, const LoadPlan& model);

/// Makes the plan train these tokens' rows too, in each module that it does not change otherwise.
void add_token_rows(AdapterPlan& plan, const LoadPlan& model, const std::vector<TokenId>& embedding,
                    const std::vector<TokenId>& head);

}  // namespace kbit
