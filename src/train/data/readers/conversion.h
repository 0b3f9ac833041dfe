// Converts Parquet files, Arrow files and hub data sets to JSON Lines, through the Python package.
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

/// Writes the rows of `source` to `rows`. For a hub data set, it reads the first of `splits` that
/// exists and returns its name, or an empty string if none exists.
std::string convert_rows(const std::string& source, const std::string& config,
                         const std::vector<std::string>& splits, const Descriptor& rows);

}  // namespace kbit::train
