// Settings of the whole process.
#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace kbit {

std::string_view version();

enum class LogLevel { debug, info, warning, error };

/// Messages below `level` are dropped, and progress is shown only up to `info` (the default).
/// Both go to standard error.
void set_log_level(LogLevel level);

/// Receives the log in place of standard error. Any thread may call its functions, and they must
/// not throw.
struct LogHandler {
  /// Receives one message, without a label or a line end.
  std::function<void(LogLevel, std::string_view)> message;
  /// Receives a line that the next status or message replaces. If unset, progress comes as
  /// occasional messages.
  std::function<void(std::string_view)> status;
};
/// An empty handler means standard error again.
void set_log_handler(LogHandler handler);

/// For a program that embeds kbit, such as the Python package: the folder that holds kbit's `bin`
/// and `lib`, and the interpreter that reads Parquet files for it. Call it before anything else.
void set_installation(const std::string& folder, const std::string& python);

/// Makes running operations throw `Interrupted` soon. Safe to call from a signal handler.
void request_interrupt();
/// Clears the interrupt request, so that work can go on.
void clear_interrupt();

/// Interrupts the operations of one thread. While it exists, they ask `should_stop` often, and
/// throw `Interrupted` if it says so.
class InterruptWatch {
 public:
  explicit InterruptWatch(std::function<bool()> should_stop);
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;
  ~InterruptWatch();

 private:
  std::function<bool()> should_stop_;
  const std::function<bool()>* outer_;
};

}  // namespace kbit
