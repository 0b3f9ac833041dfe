// Messages for the user, on standard error.
#pragma once

#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "base/message.h"
#include "kbit/runtime.h"

namespace kbit::log {

bool enabled(LogLevel level);
/// Whether the messages go where a line can be redrawn, such as a terminal.
bool on_terminal();
/// Writes one line, with a label for the level, in colour on a terminal unless NO_COLOR is set.
void write(LogLevel level, std::string_view message);
/// Shows a status line that the next status or message replaces. It needs a terminal.
void status(std::string_view line);

template <class... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) {
  write(LogLevel::debug, format_message(format, std::forward<Args>(args)...));
}

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  write(LogLevel::info, format_message(format, std::forward<Args>(args)...));
}

template <class... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
  write(LogLevel::warning, format_message(format, std::forward<Args>(args)...));
}

}  // namespace kbit::log
