// Attributes, items and slices.
#pragma once

#include <optional>

#include "text/jinja/values/value.h"

namespace kbit::jinja {

/// `value.name`: an attribute or method, else the item with that key, else undefined.
Value get_attribute(const Value& value, const Value& name);
/// `value[key]`: an item, else the attribute or method with that name, else undefined.
Value get_item(const Value& value, const Value& key);
/// An attribute or method, but never an item.
Value get_attribute_only(const Value& value, const Value& name);
/// `value[start:stop:step]`, where none stands for a part that is left out.
Value get_slice(const Value& value, const Value& start, const Value& stop, const Value& step);

}  // namespace kbit::jinja
