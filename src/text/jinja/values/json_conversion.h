// Values from JSON, and JSON text from values.
#pragma once

#include <optional>

#include "base/json.h"
#include "text/jinja/values/value.h"

namespace kbit::jinja {

/// Every string and key gets the mark.
Value value_from_json(const Json& json, Mark mark);

/// The options of Python's `json.dumps`.
struct JsonStyle {
  bool ascii_only = false;
  bool sort_keys = false;
  /// Without an indent, everything goes on one line.
  std::optional<Text> indent;
  Text item_separator;
  Text key_separator;
};

/// The contents of strings keep their marks; the punctuation has none.
Text to_json_text(const Value& value, const JsonStyle& style);

}  // namespace kbit::jinja
