#include "text/jinja/values/iteration.h"

#include "base/error.h"

namespace kbit::jinja {

std::optional<Value> Generator::next() {
  if (!source_) return std::nullopt;
  if (running_) throw error("a generator depends on itself");
  const Sandbox::Level level;
  running_ = true;
  std::optional<Value> item = source_();
  running_ = false;
  if (!item) close();
  return item;
}

bool is_iterable(const Value& value) {
  return value.is_undefined() || value.is_string() || value.is_sequence() || value.is_dict() ||
         dynamic_cast<Generator*>(value.object()) != nullptr;
}

Iterator iterate(const Value& value) {
  if (!is_iterable(value)) value.reject("something to iterate over");
  if (auto* const generator = dynamic_cast<Generator*>(value.object())) {
    return [generator] { return generator->next(); };
  }
  if (value.is_string()) {
    return [value, offset = size_t{0}]() mutable -> std::optional<Value> {
      if (offset == value.as_text().size()) return std::nullopt;
      const Character character = character_at(value.as_view(), offset);
      offset = character.end;
      return value.as_text().slice(character.begin, character.end);
    };
  }
  return [value, size = length_of(value), index = size_t{0}]() mutable -> std::optional<Value> {
    if (index == size) return std::nullopt;
    Sandbox::spend();
    return value.is_dict() ? value.as_dict().entries()[index++].key
                           : value.as_sequence().items[index++];
  };
}

Items items_of(const Value& value) {
  if (value.is_sequence()) return value.as_sequence().items;
  Items items;
  const Iterator next = iterate(value);
  while (std::optional<Value> item = next()) items.push_back(std::move(*item));
  return items;
}

Dict::Entry pair_of(const Value& value) {
  const Items items = items_of(value);
  if (items.size() != 2) throw error("expected a pair, but got {} items", items.size());
  return {.key = items[0], .value = items[1]};
}

size_t length_of(const Value& value) {
  if (value.is_undefined()) return 0;
  if (value.is_string()) return value.as_text().length();
  if (value.is_sequence()) return value.as_sequence().items.size();
  if (value.is_dict()) return value.as_dict().size();
  value.reject("something with a length");
}

Value generate(Items items) {
  return Sandbox::make<Generator>(iterate(Value::list(std::move(items))));
}

Value view_of(const Dict& dict, SequenceKind kind) {
  Items items;
  items.reserve(dict.size());
  for (const auto& [key, value] : dict.entries()) {
    if (kind == SequenceKind::dict_items) {
      items.push_back(Value::tuple({key, value}));
    } else {
      items.push_back(kind == SequenceKind::dict_keys ? key : value);
    }
  }
  return Sequence{.kind = kind, .items = std::move(items)};
}

}  // namespace kbit::jinja
