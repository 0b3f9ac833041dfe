#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/routes/responses/tools.h"

namespace kbit::server {

/// What the reply to a Responses request needs beside the prompt.
struct ResponseSetup {
  ClientTools tools;
  /// The request's `tools` as they are in force.
  Json listed_tools;
  /// If the response is to be stored, the JSON text of each item so far, with references resolved.
  std::optional<std::vector<std::string>> items;
};

/// Reads the conversation, with what it takes from the response store, and the tools, `text` and
/// `reasoning`.
ChatRequest read_responses_input(RouteContext& context, ResponseSetup& setup);

}  // namespace kbit::server
