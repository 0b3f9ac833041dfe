#include "text/jinja/values/comparison.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "text/jinja/values/iteration.h"
#include "text/jinja/values/text_operations.h"

namespace kbit::jinja {
namespace {

std::partial_ordering compare_numbers(const Value& left, const Value& right) {
  if (left.is_integer() && right.is_integer()) return left.as_integer() <=> right.as_integer();
  // A long double holds the integers of JSON exactly, which a double does not.
  const auto widen = [](const Value& number) -> long double {
    return number.is_float() ? number.as_float() : static_cast<long double>(number.as_integer());
  };
  return widen(left) <=> widen(right);
}

std::partial_ordering compare_strings(std::string_view left, std::string_view right) {
  Sandbox::spend_on_bytes(std::min(left.size(), right.size()));
  // UTF-8 sorts by bytes as it does by code points.
  return left <=> right;
}

bool equal_sequences(const Value& left, const Value& right) {
  const Sequence& first = left.as_sequence();
  const Sequence& second = right.as_sequence();
  if (first.kind != second.kind || first.items.size() != second.items.size()) return false;
  if (first.indexable()) return std::ranges::equal(first.items, second.items, equal);
  if (first.kind == SequenceKind::dict_values) return left.same_as(right);
  return std::ranges::all_of(first.items, [&](const Value& item) { return contains(right, item); });
}

bool equal_dicts(const Dict& left, const Dict& right) {
  return left.size() == right.size() &&
         std::ranges::all_of(left.entries(), [&](const Dict::Entry& entry) {
           const Value* const other = right.find(entry.key);
           return other != nullptr && equal(entry.value, *other);
         });
}

}  // namespace

bool equal(const Value& left, const Value& right) {
  const Sandbox::Level level;
  if (left.is_string() && right.is_string()) {
    return std::is_eq(compare_strings(left.as_view(), right.as_view()));
  }
  if (left.is_number() && right.is_number()) return std::is_eq(compare_numbers(left, right));
  if (left.same_as(right)) return true;
  if (left.is_sequence() && right.is_sequence()) return equal_sequences(left, right);
  if (left.is_dict() && right.is_dict()) return equal_dicts(left.as_dict(), right.as_dict());
  return left.is_undefined() && right.is_undefined();
}

std::partial_ordering compare(const Value& left, const Value& right) {
  const Sandbox::Level level;
  if (left.is_number() && right.is_number()) return compare_numbers(left, right);
  if (left.is_string() && right.is_string()) {
    return compare_strings(left.as_view(), right.as_view());
  }
  for (const SequenceKind kind : {SequenceKind::list, SequenceKind::tuple}) {
    if (!left.is(kind) || !right.is(kind)) continue;
    const Items& first = left.as_sequence().items;
    const Items& second = right.as_sequence().items;
    const auto [one, other] = std::ranges::mismatch(first, second, equal);
    if (one == first.end() || other == second.end()) return first.size() <=> second.size();
    return compare(*one, *other);
  }
  left.require_defined();
  right.require_defined();
  throw error("there is no order between {} and {}", left.type_name(), right.type_name());
}

bool contains(const Value& container, const Value& item) {
  if (container.is_string()) return find_first(container.as_view(), item.as_view()) != kNotFound;
  if (container.is_dict()) return container.as_dict().find(item) != nullptr;
  const Iterator next = iterate(container);
  while (const std::optional<Value> candidate = next()) {
    if (equal(*candidate, item)) return true;
  }
  return false;
}

bool is_hashable(const Value& value) {
  const Sandbox::Level level;
  if (value.is(SequenceKind::tuple)) {
    return std::ranges::all_of(value.as_sequence().items, is_hashable);
  }
  return !value.is_sequence() && !value.is_dict();
}

size_t hash_of(const Value& value) {
  const Sandbox::Level level;
  if (value.is_string()) {
    Sandbox::spend(value.as_text().size() / 16);
    return std::hash<std::string_view>()(value.as_view());
  }
  if (value.is_number()) return std::hash<double>()(value.as_float());
  if (value.is(SequenceKind::tuple)) {
    size_t hash = 1;
    for (const Value& item : value.as_sequence().items) hash = (hash * 31) + hash_of(item);
    return hash;
  }
  if (!is_hashable(value)) throw error("a {} cannot be a key", value.type_name());
  return std::hash<Object*>()(value.object());
}

}  // namespace kbit::jinja
