// The metadata of a GGUF file that is being read: typed values by key.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/byte_reader.h"

namespace kbit::gguf {

/// The cure for a file whose keys or tensors make no sense.
inline constexpr const char* kConvertAgain =
    "use another file of the model, or convert it again with a current llama.cpp";

/// Reads a 64-bit length, and that many bytes.
std::string_view read_string(ByteReader& bytes);

/// Values stay in the mapped file until they are asked for, and strings are views of it.
class Keys {
 public:
  /// Reads `count` keys and checks that their values lie inside the file. `path` is for messages.
  Keys(ByteReader& bytes, std::uint64_t count, std::string path);

  bool has(std::string_view key) const { return values_.contains(key); }
  bool is_array(std::string_view key) const;
  /// The length of an array, without reading it. Throws if the key is absent, or is not an array.
  std::int64_t length(std::string_view key) const;
  /// The keys that start with `prefix`, sorted.
  std::vector<std::string_view> starting_with(std::string_view prefix) const;

  /// Returns nothing if the key is absent, and throws an Error that names it if it has another
  /// type. T is one of these, or a std::vector of one:
  /// - std::int64_t, which takes integers of any width and booleans;
  /// - float, which takes any number;
  /// - bool;
  /// - std::string_view, which need not be valid UTF-8.
  template <class T>
  std::optional<T> find(std::string_view key) const;

  /// Works like `find`, but throws if the key is absent.
  template <class T>
  T get(std::string_view key) const {
    std::optional<T> value = find<T>(key);
    if (!value) throw missing(key);
    return *std::move(value);
  }

  /// Makes the error "in FILE, KEY PROBLEM", for a value that has the right type but is unusable.
  CurableError bad_value(std::string_view key, std::string_view problem) const;

 private:
  friend class Metadata;

  struct Entry {
    /// GGUF's tag for the type of the value, or of an array's items.
    std::uint32_t tag = 0;
    bool is_array = false;
    std::uint64_t count = 1;
    std::string_view bytes;
  };

  static Entry read_entry(ByteReader& bytes);
  Error missing(std::string_view key) const;
  Error wrong_type(std::string_view key, std::string_view expected) const;

  std::string path_;
  std::map<std::string_view, Entry, std::less<>> values_;
};

}  // namespace kbit::gguf
