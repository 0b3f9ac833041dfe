#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "base/error.h"

namespace kbit {

/// Reads little-endian fields one after another, and throws an Error rather than pass the end.
class ByteReader {
 public:
  /// `what` names the bytes in that Error.
  ByteReader(std::string_view bytes, const char* what) : rest_(bytes), what_(what) {}

  std::string_view rest() const { return rest_; }

  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) {
      throw error("{} needs {} more bytes, where {} are left", what_, count, rest_.size());
    }
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  ByteReader& skip(std::uint64_t count) {
    take(count);
    return *this;
  }

  template <class Number>
  Number read() {
    static_assert(std::endian::native == std::endian::little);
    Number number{};
    const std::string_view bytes = take(sizeof(Number));
    std::memcpy(&number, bytes.data(), bytes.size());
    return number;
  }

 private:
  std::string_view rest_;
  const char* what_;
};

}  // namespace kbit
