#include "base/log.h"

#include <atomic>
#include <cstdio>
#include <mutex>
#include <string>

#include <unistd.h>

#include "base/machine.h"

namespace kbit {
namespace {

std::atomic<LogLevel> lowest_level{LogLevel::info};
std::mutex log_mutex;
bool status_shown = false;

std::string level_label(LogLevel level) {
  const bool colour = log::on_terminal() && !environment("NO_COLOR");
  switch (level) {
    case LogLevel::debug:
      return "debug: ";
    case LogLevel::warning:
      return colour ? "\x1b[1;33mwarning:\x1b[0m " : "warning: ";
    case LogLevel::error:
      return colour ? "\x1b[1;31merror:\x1b[0m " : "error: ";
    default:
      return "";
  }
}

// Messages quote names from strangers' files, which must not steer the terminal.
std::string without_controls(std::string_view text) {
  std::string safe;
  for (const char c : text) {
    const bool control = static_cast<unsigned char>(c) < ' ' && c != '\n' && c != '\t';
    safe += control ? fmt::format("\\x{:02x}", static_cast<int>(c)) : std::string(1, c);
  }
  return safe;
}

void replace_status(const std::string& text, bool is_status) {
  const std::lock_guard lock(log_mutex);
  const std::string output = (status_shown ? "\r\x1b[K" : "") + text;
  std::fwrite(output.data(), 1, output.size(), stderr);
  status_shown = is_status && !text.empty();
}

}  // namespace

void set_log_level(LogLevel level) {
  lowest_level = level;
}

bool log::enabled(LogLevel level) {
  return level >= lowest_level;
}

bool log::on_terminal() {
  static const bool terminal = isatty(STDERR_FILENO) != 0 && environment("TERM") != "dumb";
  return terminal;
}

void log::write(LogLevel level, std::string_view message) {
  if (enabled(level)) replace_status(level_label(level) + without_controls(message) + "\n", false);
}

void log::status(std::string_view line) {
  if (on_terminal() && enabled(LogLevel::info)) replace_status(without_controls(line), true);
}

}  // namespace kbit
