// The values that templates compute with. They follow Python's, but only objects can change.
#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <variant>

#include "text/jinja/values/text.h"

namespace kbit::jinja {

/// This type holds any JSON integer. Arithmetic that overflows it is an error.
using Integer = __int128_t;

class Dict;
class Value;
struct Sequence;

using Items = MeteredVector<Value>;

enum class SequenceKind : std::uint8_t { list, tuple, range, dict_keys, dict_values, dict_items };

/// Cheap to copy. The `as_` functions throw an Error for a value of another type.
class Value {
 public:
  /// None.
  Value() = default;
  template <std::same_as<bool> Bool>
  Value(Bool truth) : data_(truth) {}
  template <class Int>
    requires((std::integral<Int> && !std::same_as<Int, bool>) || std::same_as<Int, Integer>)
  Value(Int number) : data_(static_cast<Integer>(number)) {}
  Value(double number) : data_(number) {}
  Value(Text text);
  Value(Sequence sequence);
  Value(Dict dict);
  Value(Object* object) : data_(object) {}

  /// Makes the value of a missing name, key or attribute. `reason` is the error for using it.
  static Value undefined(std::string_view reason);
  /// A float that prints as `spelling`.
  static Value spelled(double number, std::string_view spelling);
  static Value list(Items items);
  static Value tuple(Items items);

  bool is_undefined() const { return std::holds_alternative<Undefined>(data_); }
  bool is_none() const { return std::holds_alternative<std::monostate>(data_); }
  bool is_bool() const { return std::holds_alternative<bool>(data_); }
  /// As in Python, booleans are integers.
  bool is_integer() const { return is_bool() || std::holds_alternative<Integer>(data_); }
  bool is_float() const { return std::holds_alternative<double>(data_) || spelling() != nullptr; }
  bool is_number() const { return is_integer() || is_float(); }
  bool is_string() const { return std::holds_alternative<String>(data_); }
  bool is_sequence() const { return std::holds_alternative<SequencePointer>(data_); }
  bool is(SequenceKind kind) const;
  bool is_dict() const { return std::holds_alternative<DictPointer>(data_); }
  /// Null unless this is an object.
  Object* object() const;

  Integer as_integer() const;
  /// An integer used as a position or count, clamped so that sums of a few cannot overflow.
  std::int64_t as_index() const;
  double as_float() const;
  /// Returns the source text of a float that preserves it, or null.
  const Text* spelling() const;
  const Text& as_text() const;
  std::string_view as_view() const { return as_text().view(); }
  /// Returns the text, or null if this is None.
  const Text* as_optional_text() const { return is_none() ? nullptr : &as_text(); }
  const Sequence& as_sequence() const;
  const Dict& as_dict() const;

  /// Whether this is a string that went through `safe` or `escape`. Even with autoescaping off,
  /// such a string escapes whatever is added to it.
  bool is_markup() const { return is_string() && std::get<String>(data_).markup; }
  /// This string, as markup or not.
  Value with_markup(bool markup) const;
  /// `text` as a string that is markup if this is.
  Value derive(Text text) const { return Value(std::move(text)).with_markup(is_markup()); }

  bool truthy() const;
  /// Python's `is`.
  bool same_as(const Value& other) const { return data_ == other.data_; }
  /// Python's name for the type.
  std::string_view type_name() const;
  /// Throws if this is undefined, with the reason.
  void require_defined() const;
  /// Throws an Error that says that `expected` was needed instead of this.
  [[noreturn]] void reject(std::string_view expected) const;

 private:
  struct Undefined {
    std::shared_ptr<const Text> reason;
    bool operator==(const Undefined&) const = default;
  };
  struct String {
    std::shared_ptr<const Text> text;
    bool markup = false;
    bool operator==(const String&) const = default;
  };
  struct Spelled {
    double number;
    std::shared_ptr<const Text> text;
    bool operator==(const Spelled&) const = default;
  };
  using SequencePointer = std::shared_ptr<const Sequence>;
  using DictPointer = std::shared_ptr<const Dict>;

  void contain(const Value& item);

  std::variant<std::monostate, Undefined, bool, Integer, double, Spelled, String, SequencePointer,
               DictPointer, Object*>
      data_;
  /// The nesting depth of containers in this value. It is bounded, because destructors recurse.
  std::uint16_t depth_ = 0;
};

struct Sequence {
  SequenceKind kind = SequenceKind::list;
  Items items;
  /// The names of a named tuple's items, in static storage.
  std::span<const std::string_view> fields;

  /// The views of a dict can be iterated, but not indexed.
  bool indexable() const { return kind <= SequenceKind::range; }
};

/// Keeps its entries in the order of their insertion.
class Dict {
 public:
  struct Entry {
    Value key;
    Value value;
  };

  std::span<const Entry> entries() const { return entries_; }
  size_t size() const { return entries_.size(); }
  bool empty() const { return entries_.empty(); }

  /// Null if there is no such key. Throws if `key` is of a type that cannot be one.
  const Value* find(const Value& key) const;
  const Value* find(std::string_view key) const { return find(Value(Text(key))); }
  void set(Value key, Value value);

 private:
  using Slot = std::pair<const size_t, size_t>;

  size_t position_of(const Value& key, size_t hash) const;

  MeteredVector<Entry> entries_;
  /// From the hash of a key to the position of its entry.
  std::unordered_multimap<size_t, size_t, std::hash<size_t>, std::equal_to<>, Metered<Slot>> index_;
};

/// The arguments of a call.
struct Arguments {
  Items positional;
  Dict keywords;

  const Value& operator[](size_t index) const { return positional.at(index); }
};

}  // namespace kbit::jinja
