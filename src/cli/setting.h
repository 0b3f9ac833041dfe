#pragma once

#include <optional>
#include <utility>

#include "cli/option.h"

namespace kbit::cli {

/// Something that several options can decide. They must agree, except that the command line, which
/// is read first, wins over a file.
template <class T>
class Setting {
 public:
  void set(T value, const Given& given) {
    if (!value_) {
      value_ = std::move(value);
      source_ = given;
    } else if (value != *value_ && given.from_file == source_.from_file) {
      throw contradiction(source_.describe(), given.describe());
    }
  }

  const std::optional<T>& value() const { return value_; }
  /// The option that decided it.
  const Given& source() const { return source_; }

 private:
  std::optional<T> value_;
  Given source_;
};

}  // namespace kbit::cli
