#pragma once

#include "base/json.h"
#include "engine/grammar/grammar.h"
#include "engine/grammar/notation.h"

namespace kbit::grammar {

/// Compiles a JSON Schema to a rule whose texts all satisfy it. Not every valid text matches:
/// properties come in the schema's order, and no others beside them. Throws an Error that names any
/// keyword that cannot be enforced.
Rule add_schema(Grammar& grammar, const Json& schema);
/// Works like `add_schema` for the arguments of a tool call, which must also be an object.
Rule add_arguments(Notation& notation, const Json& schema);

}  // namespace kbit::grammar
