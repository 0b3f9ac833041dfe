// Zeroes the padding of a structure, so that equal values have equal bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <type_traits>

namespace kbit::cuda {

#if __has_builtin(__builtin_clear_padding)

/// GCC before 12.5 loses its place after an array of structures, so no padding may follow one.
template <class T>
void clear_padding(T& object) {
  __builtin_clear_padding(&object);
}

#else

/// Copies the scalars of an object to the same offsets of `target`. Clang can list a structure's
/// members only through __builtin_dump_struct, which calls this as it would call printf.
struct ScalarCopier {
  const void* object;
  std::byte* target;

  template <class T>
  void copy(const T& value) const {
    if constexpr (std::is_array_v<T>) {
      for (const auto& element : value) copy(element);
    } else if constexpr (std::is_class_v<T>) {
      __builtin_dump_struct(&value, *this);
    } else {
      const auto* bytes = reinterpret_cast<const std::byte*>(&value);
      std::memcpy(target + (bytes - static_cast<const std::byte*>(object)), bytes, sizeof(T));
    }
  }

  /// A member comes as itself if printf has a format for it, and otherwise as its address.
  template <class Member>
  void operator()(const char* /*format*/, const char* /*indent*/, const char* /*type*/,
                  const char* /*name*/, Member&& member) const {
    if constexpr (std::is_lvalue_reference_v<Member>) {
      copy(member);
    } else {
      copy(*member);
    }
  }
  /// The calls without a member print headings and braces.
  void operator()(const char* /*format*/, const char* /*indent*/ = nullptr,
                  const char* /*type*/ = nullptr, const char* /*name*/ = nullptr) const {}
};

template <class T>
void clear_padding(T& object) {
  std::array<std::byte, sizeof(T)> bytes{};
  ScalarCopier{&object, bytes.data()}.copy(object);
  std::memcpy(static_cast<void*>(&object), bytes.data(), sizeof(T));
}

#endif

}  // namespace kbit::cuda
