#pragma once

#include "base/error.h"

namespace kbit::jinja {

/// `failure`, with the line of the template in front of its cause.
inline Error at_line(int line, const Error& failure) {
  return Error(
      fmt::format("line {} of the template: {}", line, failure.cause()),
      failure.cure().empty() ? "check the template, and what is given to it" : failure.cure());
}

}  // namespace kbit::jinja
