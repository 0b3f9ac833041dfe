#pragma once

#include "base/json.h"

namespace kbit::text {

/// Validates a request as `Conversation::from_json` describes it, and returns the variables that
/// transformers would pass to a chat template.
Json chat_variables(const Json& request);

/// Throws an Error unless `kwargs` is an object of variables that a request does not set itself.
void check_template_kwargs(const Json& kwargs);

}  // namespace kbit::text
