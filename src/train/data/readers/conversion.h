// Parquet files, Arrow files and the hub's data sets, which the Python package turns into JSON
// Lines.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace kbit::train {

inline constexpr std::string_view kCureForOtherSources =
    "Parquet, Arrow and hub data sets need the Python package's kbit command: pip install "
    "'kbit[data]'";

/// Whether this kbit runs from the Python package.
bool can_convert();

/// Writes the rows of `source` to `rows`. A hub data set needs `splits`, and gives the first of
/// them that it has. Returns the name of that, or nothing if it has none of them.
std::string convert_rows(const std::string& source, const std::string& config,
                         const std::vector<std::string>& splits, const Descriptor& rows);

}  // namespace kbit::train
