#pragma once

#include "base/json.h"
#include "engine/grammar/grammar.h"
#include "engine/grammar/notation.h"

namespace kbit::grammar {

/// Compiles a JSON Schema to a rule whose texts all satisfy it. Not every valid text matches: for
/// one, properties come in the schema's order. Throws an Error that names any keyword that cannot
/// be enforced.
Rule add_schema(Grammar& grammar, const Json& schema);
/// Works like `add_schema` for the arguments of a tool call, which must also be an object.
Rule add_arguments(Notation& notation, const Json& schema);
/// Prunes a grammar that has all its rules. Throws an Error if distinct items could run out before
/// an array or object has its minimum.
void finish_grammar(Grammar& grammar);
/// Returns the finished grammar of one schema.
Grammar schema_grammar(const Json& schema, Reservation memory = {});

}  // namespace kbit::grammar
