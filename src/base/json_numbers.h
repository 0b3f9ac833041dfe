// JSON that preserves the source text of numbers, for data that a model reads or writes: 1.10 and
// 1.1 tokenize differently, and a double cannot hold a 24-digit id.
//
// A number that would not survive printing is stored as a binary value that holds its text. All
// other numbers are ordinary ones, so read numbers with `number_of` and print with `dump_json`.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"

namespace kbit {

/// Parses like `parse_json`, but preserves the source text of numbers.
Json parse_json_as_spelled(std::string_view text, std::string_view what);
/// Serializes on one line, without spaces. Invalid UTF-8 is replaced.
std::string dump_json(const Json& json);

/// Returns the value of an ordinary or a preserved number, and nothing for any other JSON.
std::optional<long double> number_of(const Json& json);
/// Returns `Json::type_name`, except that a preserved number is a "number".
std::string_view type_name_of(const Json& json);
/// Normalizes `json` for comparison: 1.10 equals 1.1, and long integers stay exact.
Json comparable(Json json);

}  // namespace kbit
