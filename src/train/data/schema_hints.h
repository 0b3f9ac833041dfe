// The errors for a row whose schema is unknown or ambiguous, with the options that would read it.
#pragma once

#include <span>
#include <string>

#include "base/error.h"
#include "base/json.h"
#include "train/data/schemas.h"

namespace kbit::train {

/// Lists the names of the row's columns for a message.
std::string listed_columns(const Json& row);
/// Makes the error for a row that lacks the column `name`, which rows of this kind need.
Error missing_column(const std::string& name, const Json& row, RowKind kind);
/// Makes the error for a row that matches none of `schemas`. Its hint leaves no column out.
Error unknown_schema(Columns& columns, std::span<const Schema> schemas, RowKind kind,
                     bool ignores_labels);
/// Checks a row that would be read as plain text. Throws an Error that lists the choices if another
/// column looks like the target for that text.
void require_no_target_column(const Json& row);

}  // namespace kbit::train
