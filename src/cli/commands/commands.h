// A command calls the library and prints the result. Its options are in options/commands.cpp.
#pragma once

#include <span>

#include "cli/command.h"

namespace kbit::cli {

/// Returns all commands, in the order of the help.
std::span<const Command> commands();

Command run_command();
Command eval_command();
Command inspect_command();
Command quantize_command();
Command train_command();
Command plot_command();
Command merge_command();
Command export_command();
Command serve_command();
Command tokenize_command();
Command bench_command();
Command doctor_command();
Command completion_command();

}  // namespace kbit::cli
