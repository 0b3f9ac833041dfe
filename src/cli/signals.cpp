#include "cli/signals.h"

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <string_view>

#include <unistd.h>

#include "base/interrupt.h"

namespace kbit::cli {
namespace {

std::atomic<int> ending_signal{SIGINT};
std::atomic<const std::function<void()>*> own_termination{nullptr};

void on_ctrl_c(int /*signal*/) {
  if (interrupt_requested()) _exit(interrupted_status());
  request_interrupt();
}

// A second signal does not force an exit, since `timeout` signals both the process and its group.
void on_termination(int signal) {
  if (const std::function<void()>* handle = own_termination) return (*handle)();
  ending_signal = signal;
  request_interrupt();
}

/// Weight files are mapped, so a failure to read one arrives as SIGBUS and cannot be thrown.
void report_lost_file(int /*signal*/) {
  constexpr std::string_view kMessage =
      "error: a weight file was cut short or became unreadable while in use; "
      "check that nothing is writing to it and that its disk is there, then try again\n";
  // Several threads may touch the file at once. Only the first reports it.
  static std::atomic_flag reported;
  while (reported.test_and_set()) pause();
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  _exit(EXIT_FAILURE);
}

/// Installs the handler without SA_RESTART, so that a blocked read returns and sees the request.
void interrupt_on(int signal, void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  sigaction(signal, &action, nullptr);
}

}  // namespace

void handle_signals() {
  interrupt_on(SIGINT, on_ctrl_c);
  interrupt_on(SIGTERM, on_termination);
  // Under nohup, SIGHUP stays ignored.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) interrupt_on(SIGHUP, on_termination);
  std::signal(SIGBUS, report_lost_file);
  std::signal(SIGPIPE, SIG_IGN);
}

TerminationHandler::TerminationHandler(std::function<void()> handle) : handle_(std::move(handle)) {
  own_termination = &handle_;
}

TerminationHandler::~TerminationHandler() {
  own_termination = nullptr;
}

bool terminating() {
  return ending_signal != SIGINT;
}

int interrupted_status() {
  return 128 + ending_signal;
}

}  // namespace kbit::cli
