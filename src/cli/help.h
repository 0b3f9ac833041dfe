// The descriptions of the option table: help pages for people, and JSON for the generator of the
// option reference and the Python stubs.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "base/json.h"
#include "cli/command.h"

namespace kbit::cli {

/// Returns the positional arguments, as in " MODEL [PROMPT]".
std::string usage_of(const options::Table& table);
/// Returns the table without the rows that have no help, or that an earlier row hides.
options::Table listed_options(options::Table table);

std::string program_help(std::span<const Command> commands);
std::string command_help(const Command& command);
/// Describes every row of every command and of every class in `kbit.options`.
Json option_table_json(std::span<const Command> commands);

/// Makes the error for a name that is no option of `command`, which is written "kbit run".
options::UsageError unknown_option(std::string_view shown,
                                   const std::optional<std::string>& suggestion,
                                   std::string_view command);

}  // namespace kbit::cli
