#pragma once

#include "server/routes/fields.h"

namespace kbit::server {

/// Reads the member `key`: a string, or a list of text parts, which are joined by line breaks.
std::optional<std::string> read_content(Fields& message, const char* key);
/// Reads a tool call into the form of chat templates and training, with its arguments as an object.
Json read_call(Fields& function, const std::optional<std::string>& id, Reservation& memory);
/// Reads a Chat Completions message into that form. The role `developer` becomes `system`,
/// and the older `function_call` and role `function` become a tool call and its result.
Json read_message(Fields& message, Reservation& memory);

}  // namespace kbit::server
