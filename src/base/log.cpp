#include "base/log.h"

#include <atomic>
#include <cstdio>
#include <memory>
#include <mutex>
#include <string>

#include <unistd.h>

#include "base/os/machine.h"
#include "base/styled_log.h"

namespace kbit {
namespace {

std::atomic<LogLevel> lowest_level{LogLevel::info};
std::mutex log_mutex;
bool status_shown = false;
std::shared_ptr<const LogHandler> log_handler;

/// Returns the log handler, or null. Callers run it unlocked, since it may take locks of its own.
std::shared_ptr<const LogHandler> current_handler() {
  const std::lock_guard lock(log_mutex);
  return log_handler;
}

std::string level_label(LogLevel level) {
  const bool colour = log::terminal().has_colour;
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

// Messages quote names from untrusted files, so terminal control characters are escaped.
std::string without_controls(std::string_view text) {
  std::string safe;
  for (size_t i = 0; i < text.size(); ++i) {
    const int byte = static_cast<unsigned char>(text[i]);
    const int next = i + 1 < text.size() ? static_cast<unsigned char>(text[i + 1]) : 0;
    if (byte == 0xC2 && next >= 0x80 && next < 0xA0) {
      safe += fmt::format("\\u{:04x}", next);
      ++i;
    } else if ((byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7F) {
      safe += fmt::format("\\x{:02x}", byte);
    } else {
      safe += text[i];
    }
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

void set_log_handler(LogHandler handler) {
  auto next = handler.message ? std::make_shared<const LogHandler>(std::move(handler)) : nullptr;
  const std::lock_guard lock(log_mutex);
  log_handler.swap(next);
}

bool log::enabled(LogLevel level) {
  return level >= lowest_level;
}

bool log::on_terminal() {
  if (const auto handler = current_handler()) return static_cast<bool>(handler->status);
  static const bool terminal = isatty(STDERR_FILENO) != 0 && environment("TERM") != "dumb";
  return terminal;
}

void log::write(LogLevel level, std::string_view message) {
  if (!enabled(level)) return;
  if (const auto handler = current_handler())
    return handler->message(level, without_controls(message));
  replace_status(level_label(level) + without_controls(message) + "\n", false);
}

void log::status(std::string_view line) {
  styled_status(without_controls(line));
}

Terminal log::terminal() {
  if (!on_terminal()) return {};
  const Terminal standard_error = Terminal::of(STDERR_FILENO);
  if (!current_handler()) return standard_error;
  return {.columns = standard_error.columns > 0 ? standard_error.columns : Terminal::kUsualColumns};
}

void log::styled(std::string_view lines) {
  if (!enabled(LogLevel::info) || lines.empty()) return;
  if (const auto handler = current_handler())
    return handler->message(LogLevel::info, lines.substr(0, lines.size() - 1));
  replace_status(std::string(lines), false);
}

void log::styled_status(std::string_view line) {
  if (!on_terminal() || !enabled(LogLevel::info)) return;
  const auto handler = current_handler();
  handler && handler->status ? handler->status(line) : replace_status(std::string(line), true);
}

}  // namespace kbit
