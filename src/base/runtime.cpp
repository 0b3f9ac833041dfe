#include "kbit/runtime.h"

#include <atomic>

#include "base/interrupt.h"
#include "kbit/error.h"

namespace kbit {
namespace {
std::atomic<bool> interrupt_flag{false};
}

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
  return interrupt_flag;
}

void check_interrupt() {
  if (interrupt_requested()) throw Interrupted();
}

}  // namespace kbit
