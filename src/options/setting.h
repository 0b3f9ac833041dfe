#pragma once

#include <optional>
#include <utility>

#include "options/option.h"

namespace kbit::options {

/// A value that several options can set. They must agree, except that the command line, which is
/// read first, overrides a config file.
template <class T>
class Setting {
 public:
  void set(T value, const Given& given) {
    if (!value_) {
      value_ = std::move(value);
      given_ = given;
    } else if (value != *value_ && given.source == given_.source) {
      throw contradiction(given_.describe(), given.describe());
    }
  }

  const std::optional<T>& value() const { return value_; }
  /// The option that set the value.
  const Given& given() const { return given_; }

 private:
  std::optional<T> value_;
  Given given_;
};

}  // namespace kbit::options
