#pragma once

#include <string>
#include <string_view>

#include "cli/option.h"

namespace kbit::cli {

/// An indented term with its explanation, which is wrapped and starts at `column`.
std::string help_row(std::string_view term, std::string_view explanation, size_t column);
/// The rows of those options that have help.
std::string help_rows(const Options& options);

}  // namespace kbit::cli
