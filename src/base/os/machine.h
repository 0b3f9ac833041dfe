// The CPU and memory limits of this process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "kbit/doctor.h"

namespace kbit {

/// Returns the value of an environment variable, or nothing if it is unset or empty.
std::optional<std::string> environment(const char* name);

/// Chooses one thread per physical core in the affinity mask, up to the cgroup's CPU quota.
Choice<int> default_threads();

/// Returns the smallest of the available memory, the headroom under each cgroup limit, and
/// `max_memory` (unless that is 0), in bytes.
Choice<std::uint64_t> memory_budget(std::uint64_t max_memory);

/// Returns the CPU's model name.
std::string cpu_name();

}  // namespace kbit
