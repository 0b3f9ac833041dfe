// Python's str() and repr().
#pragma once

#include <string>

#include "text/jinja/values/value.h"

namespace kbit::jinja {

void append_str(Text& out, const Value& value);
void append_repr(Text& out, const Value& value);
/// Python's str(). A string is returned unchanged, even if it is markup.
Value to_str(const Value& value);
Text to_repr(const Value& value);
/// The start of the repr, for error messages.
std::string describe(const Value& value);

}  // namespace kbit::jinja
