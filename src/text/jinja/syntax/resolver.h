#pragma once

#include "text/jinja/syntax/ast.h"

namespace kbit::jinja {

/// Does Jinja's compile-time analysis: which variables a block shadows, which arguments a macro
/// accepts, and whether filters and tests exist. A filter or test under an `if` is checked only
/// when it runs, since the template may be testing for it.
void resolve(Program& program);

}  // namespace kbit::jinja
