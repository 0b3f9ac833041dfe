#include "server/routes/response_format.h"

#include <utility>

namespace kbit::server {

ResponseFormat read_response_format(Fields& parent, const char* key, const char* nested) {
  static const Json kAnyObject = parse_json(R"({"type": "object"})", "a schema");
  std::optional<Fields> format = parent.section(key);
  if (!format) return {};
  const std::string type = format->required_text("type");
  if (type == "text" || type == "json_object") {
    format->finish();
    return {.schema = type == "text" ? nullptr : &kAnyObject, .field = parent.path_of(key)};
  }
  if (type != "json_schema") throw format->invalid("type", "text, json_object or json_schema");
  if (nested != nullptr) {
    std::optional<Fields> inner = format->section(nested);
    if (!inner) throw format->invalid(nested, "an object with a schema");
    format->finish();
    format = std::move(inner);
  }
  const Json* schema = format->object("schema");
  format->accept({"name", "description", "strict"});
  format->finish();
  return {.schema = schema != nullptr ? schema : &kAnyObject, .field = parent.path_of(key)};
}

}  // namespace kbit::server
