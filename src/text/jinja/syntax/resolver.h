#pragma once

#include "text/jinja/syntax/ast.h"

namespace kbit::jinja {

/// Settles what Jinja settles when it compiles: which variables a block hides, what a macro
/// accepts, and that filters and tests exist. Those under an `if` need not until they run, since
/// the template may be checking for them.
void resolve(Program& program);

}  // namespace kbit::jinja
