// The fields of rows, checked and put into the form that chat templates read. Every function throws
// an Error that names the field at fault.
#pragma once

#include <string>
#include <string_view>

#include "base/json.h"

namespace kbit::train {

/// The name of a column or a role, whatever its letter case and the spaces around it.
std::string plain_name(std::string_view name);
/// Exports often hold JSON as a string. A blank one is null.
Json unquoted(const Json& value, std::string_view field);
/// The start of a user's valid UTF-8, for a message.
std::string shortened(std::string_view text);

/// Null if `object` has no such member.
const Json& field_of(const Json& object, const std::string& key);

/// Takes a string, a number, or a list of parts that are all text.
std::string read_text(const Json& value, std::string_view field);
/// Each message gets a usual `role`, and `content` as a string. Any `tool_calls` have their
/// arguments as an object, and any reasoning is `reasoning_content`.
Json read_messages(const Json& list, std::string_view field);
/// Null if there are none.
Json read_tools(const Json& value, std::string_view field);

Json make_message(std::string_view role, std::string_view content);
/// Whether messages of this role hold what a tool gave back.
bool is_result_role(const Json& role);

}  // namespace kbit::train
