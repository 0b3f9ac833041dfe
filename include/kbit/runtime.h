// Settings of the whole process.
#pragma once

#include <string_view>

namespace kbit {

std::string_view version();

enum class LogLevel { debug, info, warning, error };

/// Messages below `level` are dropped, and progress is shown only up to `info` (the default).
/// Both go to standard error.
void set_log_level(LogLevel level);

/// Makes running operations throw `Interrupted` soon. Safe to call from a signal handler.
void request_interrupt();
/// Withdraws the request, so that work can go on.
void clear_interrupt();

}  // namespace kbit
