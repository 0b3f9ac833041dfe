// The shapes of rows: which columns hold what.
#pragma once

#include <set>
#include <string>

#include "base/json.h"
#include "train/data/sample.h"
#include "train/dataset.h"

namespace kbit::train {

/// Detects the shape of `row`, unless `options` names the columns, and adds the columns that it has
/// no use for to `unused`. Throws an Error that names the field, if the row is bad.
Sample read_sample(const Json& row, const DataOptions& options, std::set<std::string>& unused);

}  // namespace kbit::train
