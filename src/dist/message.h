#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "base/error.h"

namespace kbit {

/// Serializes values for another rank of the same build. They are taken in the order they were put.
class Message {
 public:
  template <class... Values>
  Message& put(const Values&... values) {
    (put_one(values), ...);
    return *this;
  }

  template <class T>
  T take() {
    T value{};
    if constexpr (std::is_trivially_copyable_v<T>) {
      take_bytes(&value, sizeof(T));
    } else {
      value.resize(take<std::uint64_t>());
      take_bytes(value.data(), value.size() * sizeof value[0]);
    }
    return value;
  }

  std::vector<std::byte>& bytes() { return bytes_; }

 private:
  /// `T` is trivially copyable, or a string or vector of such values.
  template <class T>
  void put_one(const T& value) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      put_bytes(&value, sizeof(T));
    } else {
      put_one(std::uint64_t{value.size()});
      put_bytes(value.data(), value.size() * sizeof value[0]);
    }
  }

  // Inlined, this draws a false -Warray-bounds from GCC 12.
  [[gnu::noinline]] void put_bytes(const void* source, size_t count) {
    const size_t end = bytes_.size();
    bytes_.resize(end + count);
    std::copy_n(static_cast<const std::byte*>(source), count, bytes_.data() + end);
  }

  void take_bytes(void* target, size_t count) {
    KBIT_CHECK(count <= bytes_.size() - taken_);
    std::copy_n(bytes_.data() + taken_, count, static_cast<std::byte*>(target));
    taken_ += count;
  }

  std::vector<std::byte> bytes_;
  size_t taken_ = 0;
};

}  // namespace kbit
