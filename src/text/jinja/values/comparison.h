// Equality, order, membership and hashing, as in Python.
#pragma once

#include <compare>

#include "text/jinja/values/value.h"

namespace kbit::jinja {

bool equal(const Value& left, const Value& right);
/// Throws for types that have no order between them.
std::partial_ordering compare(const Value& left, const Value& right);
bool contains(const Value& container, const Value& item);
/// Whether the value can be a key of a dict.
bool is_hashable(const Value& value);
/// Equal values have equal hashes. Throws for a value that is not hashable.
size_t hash_of(const Value& value);

}  // namespace kbit::jinja
