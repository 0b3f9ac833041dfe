// What this process may use of the machine.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "kbit/doctor.h"

namespace kbit {

/// The value of an environment variable, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

/// One thread for each physical core in the affinity mask, within the cgroup's CPU quota.
Choice<int> default_threads();

/// In bytes, the least of the available memory, what is left under each of the cgroups' limits, and
/// `max_memory` (if not 0).
Choice<std::uint64_t> memory_budget(std::uint64_t max_memory);

/// The processor's marketing name.
std::string cpu_name();

}  // namespace kbit
