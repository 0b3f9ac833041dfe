#pragma once

#include "base/json.h"
#include "engine/grammar/grammar.h"

namespace kbit::grammar {

/// Compiles a JSON Schema to a rule whose texts all satisfy it. Not every valid text matches:
/// properties come in the schema's order, and no others beside them. Throws an Error that names any
/// keyword that cannot be enforced. With `only_objects`, the value must also be an object.
Rule add_schema(Grammar& grammar, const Json& schema, bool only_objects = false);

}  // namespace kbit::grammar
