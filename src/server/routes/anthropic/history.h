// Translates the `system` and `messages` of Anthropic's API into the messages of a ChatRequest.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "server/routes/fields.h"

namespace kbit::server::anthropic {

struct History {
  Json messages = Json::array();
  /// Whether the last message is the assistant's, which the answer then continues.
  bool ends_with_prefill = false;
  /// The tools that messages have made available (true) or withdrawn (false), by name.
  std::map<std::string, bool> tool_changes;
  /// The `output_config` of the last system message that has one.
  std::optional<Fields> output_config;
};

History read_history(Fields& body);

}  // namespace kbit::server::anthropic
