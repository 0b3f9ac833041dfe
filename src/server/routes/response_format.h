// Structured outputs: the constraint on the text of an answer.
#pragma once

#include <optional>
#include <string>

#include "server/routes/fields.h"

namespace kbit::server {

struct ResponseFormat {
  bool is_constrained() const { return schema != nullptr; }

  /// A JSON schema within the request's body, or null.
  const Json* schema = nullptr;
  /// The field that gave the constraint, for error messages.
  std::string field;
};

/// Reads OpenAI's `{"type": ...}` from the member `key` of `parent`. `nested` is the key under
/// which Chat Completions keeps the schema, or null for the flat form of the other APIs.
ResponseFormat read_response_format(Fields& parent, const char* key, const char* nested);

}  // namespace kbit::server
