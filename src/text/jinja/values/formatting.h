// Python's two kinds of string formatting: `%` and str.format().
#pragma once

#include "text/jinja/values/value.h"

namespace kbit::jinja {

/// `pattern % values`.
Value format_with_percent(const Value& pattern, const Value& values);
/// `pattern.format(...)`.
Text format_with_braces(const Text& pattern, const Arguments& arguments);

}  // namespace kbit::jinja
