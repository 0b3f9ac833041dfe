// Options to suggest for a row whose shape is not clear.
#pragma once

#include <string>

#include "base/json.h"

namespace kbit::train {

/// Those for the row's two longest texts, in their order unless their names tell.
std::string suggested_options(const Json& row);
/// For a row that would be plain text. Throws an Error with the choices, if another of its columns
/// looks like what the model is to give for that text.
void require_no_target_column(const Json& row);

}  // namespace kbit::train
