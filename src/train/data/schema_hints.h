// Suggests options for a row whose schema is unknown or ambiguous.
#pragma once

#include <string>

#include "base/json.h"

namespace kbit::train {

/// Returns options that name the row's two longest texts, in row order unless their names differ in
/// kind, as with "answer".
std::string suggested_options(const Json& row);
/// Checks a row that would be read as plain text. Throws an Error that lists the choices if another
/// column looks like the target for that text.
void require_no_target_column(const Json& row);

}  // namespace kbit::train
