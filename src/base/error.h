// Bad input throws an Error with cause, values and cure. KBIT_CHECK is for our own bugs.
#pragma once

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include <fmt/core.h>

#include "base/message.h"
#include "kbit/error.h"

namespace kbit {

/// An Error that can still be given its cure: `throw error("{} is odd", n).cure("try {}", n + 1)`.
class CurableError : public Error {
 public:
  using Error::Error;

  template <class... Args>
  Error cure(fmt::format_string<Args...> format, Args&&... args) const {
    return Error(cause(), format_message(format, std::forward<Args>(args)...));
  }
};

template <class... Args>
CurableError error(fmt::format_string<Args...> format, Args&&... args) {
  return CurableError(format_message(format, std::forward<Args>(args)...));
}

/// Makes an error like `error`, and appends the description of `errno`.
template <class... Args>
CurableError system_error(fmt::format_string<Args...> format, Args&&... args) {
  const std::string reason = std::generic_category().message(errno);
  return CurableError(format_message(format, std::forward<Args>(args)...) + ": " + reason);
}

[[noreturn]] void fail_check(const char* condition, const char* file, int line);

}  // namespace kbit

/// Throws std::logic_error if an invariant of the program does not hold. Active in every build.
#define KBIT_CHECK(condition) \
  ((condition) ? void() : ::kbit::fail_check(#condition, __FILE__, __LINE__))
