#pragma once

#include <memory>

#include "base/json.h"
#include "engine/grammar/grammar.h"

namespace kbit::grammar {

/// What the text of an answer must be.
struct OutputConstraint {
  enum class Kind { schema, regex, choice };

  /// Reads vLLM's `structured_outputs`, which must outlive the result. Throws an Error that names
  /// any member that is wrong.
  static OutputConstraint from_structured_outputs(const Json& given);
  static OutputConstraint owning(Json schema);

  explicit operator bool() const { return value != nullptr; }
  const Json* schema() const { return kind == Kind::schema ? value : nullptr; }

  /// A JSON Schema, a regular expression for the whole text, or a list of texts. Null allows any.
  const Json* value = nullptr;
  Kind kind = Kind::schema;
  /// Owns `value` if the request does not.
  std::shared_ptr<const Json> storage;
};

/// Throws an Error if the constraint cannot be enforced.
Rule add_constraint(Grammar& grammar, const OutputConstraint& constraint);

}  // namespace kbit::grammar
