// Iteration over strings, sequences, dicts and generators.
#pragma once

#include <functional>
#include <optional>

#include "text/jinja/values/object.h"

namespace kbit::jinja {

/// Gives the next item at each call, and nothing once there are no more.
using Iterator = std::function<std::optional<Value>()>;

/// The result of `map`, `select` and similar filters. As in Python it is lazy, can be read only
/// once, has no length and is true even when empty. Templates behave differently if it is a list.
class Generator final : public Object {
 public:
  explicit Generator(Iterator source) : source_(std::move(source)) {}

  std::string_view type_name() const override { return "generator"; }
  std::optional<Value> next();
  /// Releases the source, which need not live until the rendering ends as this object does.
  void close() { source_ = nullptr; }

 private:
  Iterator source_;
  bool running_ = false;
};

bool is_iterable(const Value& value);
Iterator iterate(const Value& value);
Items items_of(const Value& value);
/// The two items of a value that must have two.
Dict::Entry pair_of(const Value& value);
size_t length_of(const Value& value);
/// A generator of these items.
Value generate(Items items);
/// The keys, values or (key, value) pairs of a dict.
Value view_of(const Dict& dict, SequenceKind kind);

}  // namespace kbit::jinja
