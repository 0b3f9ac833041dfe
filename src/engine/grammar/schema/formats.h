#pragma once

#include <optional>
#include <string_view>

namespace kbit::grammar {

/// Returns a regular expression that matches, as a whole, the common strings of a `format` of the
/// standard or of Pydantic. Any other format is an annotation, and has none. A `uri` is an HTTP
/// address, unless it `has_pattern` beside it to say which scheme it has.
std::optional<std::string_view> pattern_of_format(std::string_view format, bool has_pattern);

}  // namespace kbit::grammar
