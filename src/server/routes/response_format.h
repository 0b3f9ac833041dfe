// Structured outputs: the constraint on the text of an answer.
#pragma once

#include <optional>
#include <string>

#include "base/request_memory.h"
#include "engine/grammar/output_constraint.h"
#include "server/routes/fields.h"

namespace kbit::server {

struct ResponseFormat {
  bool is_constrained() const { return static_cast<bool>(constraint); }

  /// It may point into the request's body.
  grammar::OutputConstraint constraint;
  /// The field that gave the constraint, for error messages.
  std::string field;
};

/// Reads OpenAI's `{"type": ...}` from the member `key` of `parent`. `nested` is the key under
/// which Chat Completions keeps the schema, or null for the flat form of the other APIs.
ResponseFormat read_response_format(Fields& parent, const char* key, const char* nested);
/// Reads `response_format` and vLLM's `structured_outputs`, of which a request may have one.
ResponseFormat read_output_constraint(Fields& body, Reservation& memory);

}  // namespace kbit::server
