#include "text/jinja/values/access.h"

#include <algorithm>

#include "base/error.h"
#include "text/jinja/builtins/builtins.h"
#include "text/jinja/values/comparison.h"
#include "text/jinja/values/iteration.h"
#include "text/jinja/values/printing.h"

namespace kbit::jinja {
namespace {

std::optional<Value> find_attribute(const Value& value, std::string_view name) {
  if (Object* const object = value.object()) return object->attribute(name);
  if (const Builtin* const method = find_method(value, name)) {
    return Sandbox::make<Function>([method, value](const Arguments& arguments) {
      return call_method(*method, value, arguments);
    });
  }
  if (is_mutating_method(value, name)) {
    return Value::undefined(
        fmt::format("the method '{}' is not allowed, since a template cannot change a {}", name,
                    value.type_name()));
  }
  if (value.is_sequence()) {
    const Sequence& sequence = value.as_sequence();
    const auto field = std::ranges::find(sequence.fields, name);
    if (field != sequence.fields.end()) return sequence.items[field - sequence.fields.begin()];
  }
  return std::nullopt;
}

bool is_indexable(const Value& value) {
  return value.is_string() || (value.is_sequence() && value.as_sequence().indexable());
}

std::optional<Value> find_item(const Value& value, const Value& key) {
  if (value.is_dict()) {
    const Value* const item = is_hashable(key) ? value.as_dict().find(key) : nullptr;
    return item != nullptr ? std::optional(*item) : std::nullopt;
  }
  if (!is_indexable(value) || !key.is_integer()) return std::nullopt;
  const auto length = static_cast<std::int64_t>(length_of(value));
  const std::int64_t index = key.as_index() + (key.as_index() < 0 ? length : 0);
  if (index < 0 || index >= length) return std::nullopt;
  if (value.is_sequence()) return value.as_sequence().items[index];
  const Text& text = value.as_text();
  const Character character = character_at(text.view(), text.offset_of(index));
  return value.derive(text.slice(character.begin, character.end));
}

Value missing_member(const Value& value, const Value& key) {
  return Value::undefined(fmt::format("the {} has no {} {}", value.type_name(),
                                      key.is_string() ? "attribute" : "item", describe(key)));
}

/// The positions `first`, `first + step` and so on, `count` of them.
struct Stride {
  std::int64_t first;
  std::int64_t step;
  std::int64_t count;
};

Stride resolve_slice(std::int64_t length, const Value& start, const Value& stop,
                     std::int64_t step) {
  if (step == 0) throw error("the step of a slice is zero");
  const std::int64_t lowest = step > 0 ? 0 : -1;
  const std::int64_t highest = length + lowest;
  const auto resolve = [&](const Value& bound, std::int64_t fallback) {
    if (bound.is_none()) return fallback;
    const std::int64_t index = bound.as_index();
    return std::clamp(index < 0 ? index + length : index, lowest, highest);
  };
  const std::int64_t first = resolve(start, step > 0 ? lowest : highest);
  const std::int64_t end = resolve(stop, step > 0 ? highest : lowest);
  const std::int64_t count = (end - first + step - (step > 0 ? 1 : -1)) / step;
  return {.first = first, .step = step, .count = std::max<std::int64_t>(count, 0)};
}

Text slice_text(const Text& text, const Stride& stride) {
  if (stride.count == 0) return {};
  const size_t begin = text.offset_of(stride.first);
  if (stride.step == 1) return text.slice(begin, text.offset_of(stride.first + stride.count));
  Character character = character_at(text.view(), begin);
  Text result = text.slice(character.begin, character.end);
  for (std::int64_t taken = 1; taken < stride.count; ++taken) {
    for (std::int64_t moved = 0; moved < std::abs(stride.step); ++moved) {
      character = stride.step > 0 ? character_at(text.view(), character.end)
                                  : character_before(text.view(), character.begin);
    }
    result.append(text, character.begin, character.end);
  }
  return result;
}

}  // namespace

Value get_attribute(const Value& value, const Value& name) {
  value.require_defined();
  std::optional<Value> found = find_attribute(value, name.as_view());
  if (!found) found = find_item(value, name);
  return found ? std::move(*found) : missing_member(value, name);
}

Value get_item(const Value& value, const Value& key) {
  value.require_defined();
  std::optional<Value> found = find_item(value, key);
  if (!found && key.is_string()) found = find_attribute(value, key.as_view());
  return found ? std::move(*found) : missing_member(value, key);
}

Value get_attribute_only(const Value& value, const Value& name) {
  value.require_defined();
  std::optional<Value> found = find_attribute(value, name.as_view());
  return found ? std::move(*found) : missing_member(value, name);
}

Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!is_indexable(value)) value.reject("a string or list to slice");
  const Stride stride = resolve_slice(static_cast<std::int64_t>(length_of(value)), start, stop,
                                      step.is_none() ? 1 : step.as_index());
  if (value.is_string()) return value.derive(slice_text(value.as_text(), stride));
  const Sequence& sequence = value.as_sequence();
  Items items;
  items.reserve(stride.count);
  for (std::int64_t taken = 0; taken < stride.count; ++taken) {
    items.push_back(sequence.items[stride.first + (taken * stride.step)]);
  }
  return Sequence{.kind = sequence.kind, .items = std::move(items)};
}

}  // namespace kbit::jinja
