#pragma once

#include <functional>

namespace kbit::cli {

/// SIGINT, SIGTERM and SIGHUP request an interrupt, so that the program unwinds and cleans up. A
/// second Ctrl-C exits at once.
void handle_signals();
/// While this object exists, the handler of SIGTERM and SIGHUP calls its function instead.
class TerminationHandler {
 public:
  explicit TerminationHandler(std::function<void()> handle);
  TerminationHandler(const TerminationHandler&) = delete;
  TerminationHandler& operator=(const TerminationHandler&) = delete;
  ~TerminationHandler();

 private:
  std::function<void()> handle_;
};

/// Whether a signal has asked the whole program to end. Ctrl-C asks only to stop the current work.
bool terminating();
/// Returns the exit status after an interrupt: 128 plus the signal's number, as shells report it.
int interrupted_status();

}  // namespace kbit::cli
