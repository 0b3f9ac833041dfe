// JSON values as JSON Schema sees them: 1.0 is an integer, and the order of keys does not matter.
#pragma once

#include <string>

#include "base/json.h"
#include "text/output/parameter_types.h"

namespace kbit::grammar {

namespace json_types = text::json_types;

/// The one of the `json_types` that `value` has.
unsigned type_of_value(const Json& value);
/// The `json_types` that the value of the keyword `type` names. Throws an Error if it is wrong.
unsigned types_named(const Json& type);
/// Returns JSON text that two values share exactly if they are equal.
std::string canonical_text(const Json& value);
/// The keyword's value, or null if `schema` lacks it.
const Json* keyword_of(const Json& schema, const char* name);

}  // namespace kbit::grammar
