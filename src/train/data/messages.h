// Validates the fields of a row, and normalizes them into the form that chat templates read. Every
// function throws an Error that names the field at fault.
#pragma once

#include <string>
#include <string_view>

#include "base/json.h"
#include "train/compat_version.h"

namespace kbit::train {

/// Returns the name of a column or a role in lower case, without surrounding spaces.
std::string normalized_name(std::string_view name);
/// Numbers keep their source text, so the result needs the functions of base/json_numbers.h.
Json parse_data(std::string_view text, std::string_view what, CompatVersion compat);
/// Parses JSON that an export has stored inside a string. A blank string becomes null.
Json unquoted(const Json& value, std::string_view field, CompatVersion compat);
/// Shortens valid UTF-8 for quoting in a message.
std::string shortened(std::string_view text);

/// Returns the member `key`, or null if `object` has none.
const Json& field_of(const Json& object, const std::string& key);

/// Reads a string, a number, or a list of text parts. Line breaks join parts, as in the server.
std::string read_text(const Json& value, std::string_view field, CompatVersion compat);
/// Each message gets a standard `role`, and `content` as a string. The arguments of `tool_calls`
/// become objects, and reasoning moves to `reasoning_content`. A message that is excluded from
/// training gets a `weight` of 0.
Json read_messages(const Json& list, std::string_view field, CompatVersion compat);
/// Returns the tool definitions, or null if there are none.
Json read_tools(const Json& value, std::string_view field, CompatVersion compat);

Json make_message(std::string_view role, std::string_view content);
/// Whether messages of this role hold tool results.
bool is_result_role(const Json& role);

}  // namespace kbit::train
