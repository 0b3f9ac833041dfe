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
    return {{type == "text" ? nullptr : &kAnyObject}, parent.path_of(key)};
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
  return {{schema != nullptr ? schema : &kAnyObject}, parent.path_of(key)};
}

ResponseFormat read_output_constraint(Fields& body, Reservation& memory) {
  constexpr const char* kField = "structured_outputs";
  ResponseFormat format = read_response_format(body, "response_format", "json_schema");
  const Json* given = body.object(kField);
  if (given == nullptr || given->empty()) return format;
  if (format.is_constrained()) {
    throw ApiError(error("structured_outputs and response_format both constrain the answer")
                       .cure("give one of them"),
                   kField);
  }
  if (const auto text = given->find("json"); text != given->end() && text->is_string())
    memory.add(parsed_bytes(text->get_ref<const std::string&>()), {"its schema", "shorten it"});
  try {
    return {grammar::OutputConstraint::from_structured_outputs(*given), kField};
  } catch (const Error& failure) {
    throw ApiError(failure, kField);
  }
}

}  // namespace kbit::server
