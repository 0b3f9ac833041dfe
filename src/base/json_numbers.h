// JSON whose numbers keep their spelling, for what a model is to read or write: 1.10 is not 1.1 to
// it, and a double does not hold a 24-digit id.
//
// A number that printing would not reproduce is held as a binary value with its text. All other
// numbers are ordinary ones, so read numbers with `number_of` and print with `dump_json`.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"

namespace kbit {

/// As `parse_json`, but keeps the spelling of numbers.
Json parse_json_as_spelled(std::string_view text, std::string_view what);
/// On one line, without spaces. Bytes that are not UTF-8 are replaced.
std::string dump_json(const Json& json);

/// Nothing unless `json` is a number, of either kind.
std::optional<long double> number_of(const Json& json);
/// As `Json::type_name`, which does not know a spelled number for a number.
std::string_view type_name_of(const Json& json);
/// `json` in a form in which 1.10 equals 1.1, while long integers stay exact.
Json comparable(Json json);

}  // namespace kbit
