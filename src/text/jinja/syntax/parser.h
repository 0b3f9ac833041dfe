#pragma once

#include <string_view>

#include "text/jinja/syntax/ast.h"

namespace kbit::jinja {

/// Throws an Error with the line, if `source` is malformed. The result has yet to be resolved.
Program parse(std::string_view source);

}  // namespace kbit::jinja
