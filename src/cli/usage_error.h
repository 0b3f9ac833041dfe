#pragma once

#include <string>
#include <string_view>

#include "base/error.h"

namespace kbit::cli {

/// A mistake in the options, as opposed to one in what they name. The exit status is 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

inline UsageError contradiction(std::string_view first, std::string_view second) {
  return UsageError(fmt::format("{} contradicts {}", second, first), "give only one of them");
}

inline UsageError not_supported(std::string_view what, const std::string& cure = "leave it out") {
  return UsageError(fmt::format("{} is not supported yet", what), cure);
}

}  // namespace kbit::cli
