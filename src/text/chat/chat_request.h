#pragma once

#include "base/json.h"

namespace kbit::text {

/// Checks a request as `Conversation::from_json` describes it, and gives the variables that it sets
/// for a chat template, as transformers would set them.
Json chat_variables(const Json& request);

/// Throws an Error unless `kwargs` is an object of variables that a request does not set itself.
void check_template_kwargs(const Json& kwargs);

}  // namespace kbit::text
