#include "kbit/runtime.h"

#include <atomic>
#include <utility>

#include "base/interrupt.h"
#include "kbit/error.h"

namespace kbit {
namespace {
std::atomic<bool> interrupt_flag{false};
thread_local int interrupt_holds = 0;
thread_local const std::function<bool()>* interrupt_watch = nullptr;
}  // namespace

std::string_view version() {
  return KBIT_VERSION;
}

void request_interrupt() {
  interrupt_flag = true;
}
void clear_interrupt() {
  interrupt_flag = false;
}
bool interrupt_requested() {
  return interrupt_flag || (interrupt_watch != nullptr && (*interrupt_watch)());
}

void check_interrupt() {
  if (interrupt_requested() && interrupt_holds == 0) throw Interrupted();
}

InterruptWatch::InterruptWatch(std::function<bool()> should_stop)
    : should_stop_(std::move(should_stop)), outer_(std::exchange(interrupt_watch, &should_stop_)) {}
InterruptWatch::~InterruptWatch() {
  interrupt_watch = outer_;
}

InterruptHold::InterruptHold() {
  ++interrupt_holds;
}
InterruptHold::~InterruptHold() {
  --interrupt_holds;
}

}  // namespace kbit
