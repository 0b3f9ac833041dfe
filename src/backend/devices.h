#pragma once

#include <memory>
#include <string_view>

#include "backend/backend.h"

namespace kbit {

/// `device` is "cpu" or "reference"; GPUs are opened by runtime/devices.h, which checks them.
/// `threads` of 0 picks the machine's default.
std::unique_ptr<Backend> open_device(std::string_view device, int threads);

}  // namespace kbit
