#include "formats/gguf/keys.h"

#include <algorithm>
#include <array>
#include <limits>

namespace kbit::gguf {
namespace {

constexpr std::uint64_t kMaxKeys = 1 << 16;
constexpr std::uint64_t kMaxArrayItems = 1 << 24;

/// The types of values, with the numbers that they have in a file.
enum class Tag : std::uint32_t {
  u8,
  i8,
  u16,
  i16,
  u32,
  i32,
  f32,
  boolean,
  string,
  array,
  u64,
  i64,
  f64,
};
/// The size of each type, or 0 if it has no fixed size.
constexpr std::array<int, 13> kTagBytes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

std::int64_t read_integer(ByteReader& bytes, Tag tag) {
  switch (tag) {
    case Tag::i8:
      return bytes.read<std::int8_t>();
    case Tag::u16:
      return bytes.read<std::uint16_t>();
    case Tag::i16:
      return bytes.read<std::int16_t>();
    case Tag::u32:
      return bytes.read<std::uint32_t>();
    case Tag::i32:
      return bytes.read<std::int32_t>();
    case Tag::u64:
      return std::min<std::uint64_t>(bytes.read<std::uint64_t>(),
                                     std::numeric_limits<std::int64_t>::max());
    case Tag::i64:
      return bytes.read<std::int64_t>();
    default:
      return bytes.read<std::uint8_t>();
  }
}

/// How the values that become a T are read. The primary template is for integers.
template <class T>
struct ValueReader {
  static constexpr const char* kName = "an integer";
  static bool takes(Tag tag) { return tag != Tag::string && tag != Tag::f32 && tag != Tag::f64; }
  static T read(ByteReader& bytes, Tag tag) { return read_integer(bytes, tag); }
};

template <>
struct ValueReader<float> {
  static constexpr const char* kName = "a number";
  static bool takes(Tag tag) { return tag != Tag::string && tag != Tag::boolean; }
  static float read(ByteReader& bytes, Tag tag) {
    if (tag == Tag::f64) return static_cast<float>(bytes.read<double>());
    return tag == Tag::f32 ? bytes.read<float>() : static_cast<float>(read_integer(bytes, tag));
  }
};

template <>
struct ValueReader<bool> {
  static constexpr const char* kName = "a boolean";
  static bool takes(Tag tag) { return tag == Tag::boolean; }
  static bool read(ByteReader& bytes, Tag tag) { return read_integer(bytes, tag) != 0; }
};

template <>
struct ValueReader<std::string_view> {
  static constexpr const char* kName = "a string";
  static bool takes(Tag tag) { return tag == Tag::string; }
  static std::string_view read(ByteReader& bytes, Tag /*tag*/) { return read_string(bytes); }
};

template <class T>
constexpr bool kIsVector = false;
template <class T>
constexpr bool kIsVector<std::vector<T>> = true;

}  // namespace

std::string_view read_string(ByteReader& bytes) {
  return bytes.take(bytes.read<std::uint64_t>());
}

Keys::Keys(ByteReader& bytes, std::uint64_t count, std::string path) : path_(std::move(path)) {
  if (count > kMaxKeys) throw error("it lists {} keys, and the limit is {}", count, kMaxKeys);
  for (std::uint64_t i = 0; i < count; ++i) {
    const std::string_view key = read_string(bytes);
    try {
      if (!values_.emplace(key, read_entry(bytes)).second) throw error("it is there twice");
    } catch (const Error& failure) {
      throw error("the key '{:.200}' is damaged: {}", key, failure.cause());
    }
  }
}

Keys::Entry Keys::read_entry(ByteReader& bytes) {
  Entry entry{.tag = bytes.read<std::uint32_t>()};
  if (Tag{entry.tag} == Tag::array) {
    entry.is_array = true;
    entry.tag = bytes.read<std::uint32_t>();
    entry.count = bytes.read<std::uint64_t>();
    if (Tag{entry.tag} == Tag::array) throw error("it is an array of arrays");
    if (entry.count > kMaxArrayItems)
      throw error("it lists {} items, and the limit is {}", entry.count, kMaxArrayItems);
  }
  if (entry.tag >= kTagBytes.size()) throw error("it has the unknown type {}", entry.tag);
  const std::string_view start = bytes.rest();
  if (Tag{entry.tag} == Tag::string) {
    for (std::uint64_t i = 0; i < entry.count; ++i) read_string(bytes);
  } else {
    bytes.skip(entry.count * kTagBytes[entry.tag]);
  }
  entry.bytes = start.substr(0, start.size() - bytes.rest().size());
  return entry;
}

bool Keys::is_array(std::string_view key) const {
  const auto found = values_.find(key);
  return found != values_.end() && found->second.is_array;
}

std::int64_t Keys::length(std::string_view key) const {
  if (!has(key)) throw missing(key);
  if (!is_array(key)) throw wrong_type(key, "an array");
  return static_cast<std::int64_t>(values_.at(key).count);
}

std::vector<std::string_view> Keys::starting_with(std::string_view prefix) const {
  std::vector<std::string_view> names;
  for (auto at = values_.lower_bound(prefix); at != values_.end() && at->first.starts_with(prefix);
       ++at) {
    names.push_back(at->first);
  }
  return names;
}

template <class T>
std::optional<T> Keys::find(std::string_view key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return std::nullopt;
  const Entry& entry = found->second;
  const Tag tag{entry.tag};
  ByteReader bytes(entry.bytes, "a value");
  if constexpr (kIsVector<T>) {
    using Item = ValueReader<typename T::value_type>;
    if (!entry.is_array || (entry.count > 0 && !Item::takes(tag)))
      throw wrong_type(key, fmt::format("an array in which each item is {}", Item::kName));
    T items;
    items.reserve(entry.count);
    for (std::uint64_t i = 0; i < entry.count; ++i) items.push_back(Item::read(bytes, tag));
    return items;
  } else {
    if (entry.is_array || !ValueReader<T>::takes(tag)) throw wrong_type(key, ValueReader<T>::kName);
    return ValueReader<T>::read(bytes, tag);
  }
}

template std::optional<std::int64_t> Keys::find(std::string_view) const;
template std::optional<float> Keys::find(std::string_view) const;
template std::optional<bool> Keys::find(std::string_view) const;
template std::optional<std::string_view> Keys::find(std::string_view) const;
template std::optional<std::vector<std::int64_t>> Keys::find(std::string_view) const;
template std::optional<std::vector<float>> Keys::find(std::string_view) const;
template std::optional<std::vector<bool>> Keys::find(std::string_view) const;
template std::optional<std::vector<std::string_view>> Keys::find(std::string_view) const;

CurableError Keys::bad_value(std::string_view key, std::string_view problem) const {
  return error("in {}, {} {}", path_, key, problem);
}

Error Keys::missing(std::string_view key) const {
  return error("{} lacks the key {}", path_, key).cure("{}", kConvertAgain);
}

Error Keys::wrong_type(std::string_view key, std::string_view expected) const {
  return bad_value(key, fmt::format("is not {}", expected)).cure("{}", kConvertAgain);
}

}  // namespace kbit::gguf
