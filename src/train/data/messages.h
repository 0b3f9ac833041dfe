// The fields of rows, checked and put into the form that chat templates read. Every function throws
// an Error that names the field at fault.
#pragma once

#include <string>
#include <string_view>

#include "base/json.h"
#include "train/compat_version.h"

namespace kbit::train {

/// The name of a column or a role, whatever its letter case and the spaces around it.
std::string normalized_name(std::string_view name);
/// Numbers keep their spelling, so the result needs the functions of base/json_numbers.h.
Json parse_data(std::string_view text, std::string_view what, CompatVersion compat);
/// Exports often hold JSON as a string. A blank one is null.
Json unquoted(const Json& value, std::string_view field, CompatVersion compat);
/// The start of a user's valid UTF-8, for a message.
std::string shortened(std::string_view text);

/// Null if `object` has no such member.
const Json& field_of(const Json& object, const std::string& key);

/// Takes a string, a number, or a list of parts that are all text. A line break joins
/// parts, as in the server.
std::string read_text(const Json& value, std::string_view field, CompatVersion compat);
/// Each message gets a usual `role`, and `content` as a string. Any `tool_calls` have their
/// arguments as an object, and any reasoning is `reasoning_content`. One that is not to be trained
/// has a `weight` of 0.
Json read_messages(const Json& list, std::string_view field, CompatVersion compat);
/// Null if there are none.
Json read_tools(const Json& value, std::string_view field, CompatVersion compat);

Json make_message(std::string_view role, std::string_view content);
/// Whether messages of this role hold what a tool gave back.
bool is_result_role(const Json& role);

}  // namespace kbit::train
