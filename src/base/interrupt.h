#pragma once

#include "kbit/runtime.h"

namespace kbit {

bool interrupt_requested();
/// Throws Interrupted if `request_interrupt()` was called. Long loops call this.
void check_interrupt();

}  // namespace kbit
