#pragma once

#include <exception>
#include <stdexcept>
#include <string>

namespace kbit {

/// Bad input, or a failure outside the program. `what()` is the cause followed by the cure.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& cause, const std::string& cure = {})
      : std::runtime_error(cure.empty() ? cause : cause + "; " + cure),
        cause_(cause),
        cure_(cure) {}

  /// What went wrong, with the values involved.
  const std::string& cause() const { return cause_; }
  /// What the user can do about it. May be empty.
  const std::string& cure() const { return cure_; }

 private:
  std::string cause_;
  std::string cure_;
};

/// Thrown by a long operation after `request_interrupt()`.
class Interrupted : public std::exception {
 public:
  const char* what() const noexcept override { return "interrupted"; }
};

}  // namespace kbit
