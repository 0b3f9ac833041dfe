#pragma once

#include <string_view>

#include "base/error.h"

namespace kbit::options {

/// A mistake in the options themselves, and not in a file that they name. The exit status is 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// A name that is not an option. Python raises it as a KeywordError.
class UnknownOption : public UsageError {
 public:
  using UsageError::UsageError;
};

inline UsageError contradiction(std::string_view first, std::string_view second) {
  return UsageError(fmt::format("{} contradicts {}", second, first), "give only one of them");
}

}  // namespace kbit::options
