#pragma once

#include "kbit/runtime.h"

namespace kbit {

bool interrupt_requested();
/// Throws Interrupted if `request_interrupt()` was called. Long loops call this.
void check_interrupt();

/// Defers interrupts: while it exists, `check_interrupt` does nothing on this thread.
class InterruptHold {
 public:
  InterruptHold();
  InterruptHold(const InterruptHold&) = delete;
  InterruptHold& operator=(const InterruptHold&) = delete;
  ~InterruptHold();
};

}  // namespace kbit
