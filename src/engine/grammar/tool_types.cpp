#include "engine/grammar/tool_types.h"

#include <nlohmann/json.hpp>

#include "base/json_numbers.h"
#include "engine/grammar/schema/references.h"
#include "engine/grammar/schema/values.h"
#include "kbit/error.h"

namespace kbit::grammar {
namespace {

const Json& list_in(const Json& schema, const char* keyword) {
  static const Json kEmpty = Json::array();
  const Json* list = keyword_of(schema, keyword);
  return list != nullptr && list->is_array() ? *list : kEmpty;
}

/// Text counts toward the limit on work, since references can make a long one be read many times.
constexpr int kTextBytesPerWork = 8;
/// The work of a malformed keyword, whose exception is slow.
constexpr std::int64_t kFailureWork = 100;

}  // namespace

void ToolTypeFinder::add(const std::string& tool, const Json& schema) {
  add_parameters(schema, schema, 0, types_[tool]);
}

bool ToolTypeFinder::may_visit(const Json& schema, int depth) {
  constexpr int kMaxDepth = 16;
  work_left_ -= 1 + std::ssize(schema);
  if (!schema.is_object() || depth >= kMaxDepth || work_left_ <= 0) return false;
  for (const char* keyword : {"type", "$ref"}) {
    if (const Json* value = keyword_of(schema, keyword))
      work_left_ -= std::ssize(dump_json(*value)) / kTextBytesPerWork;
  }
  return true;
}

void ToolTypeFinder::add_parameters(const Json& root, const Json& schema, int depth,
                                    text::ParameterTypes& found) {
  if (!may_visit(schema, depth)) return;
  if (const Json* named = keyword_of(schema, "properties");
      named != nullptr && named->is_object()) {
    for (const auto& [name, value] : named->get_ref<const Json::object_t&>()) {
      work_left_ -= std::ssize(name) / kTextBytesPerWork;
      found.named[name] |= possible_types(root, value, 0);
    }
  }
  if (const Json* others = keyword_of(schema, "additionalProperties"))
    found.others = possible_types(root, *others, 0);
  if (const Json* patterned = keyword_of(schema, "patternProperties");
      patterned != nullptr && patterned->is_object() && !patterned->empty()) {
    if (schema.value("additionalProperties", Json()) == false) found.others = 0;
    for (const Json& value : *patterned) found.others |= possible_types(root, value, 0);
  }
  for (const char* keyword : {"allOf", "anyOf", "oneOf"}) {
    for (const Json& part : list_in(schema, keyword)) add_parameters(root, part, depth + 1, found);
  }
  for (const Json* part :
       {keyword_of(schema, "then"), keyword_of(schema, "else"), follow_reference(root, schema)}) {
    if (part != nullptr) add_parameters(root, *part, depth + 1, found);
  }
}

const Json* ToolTypeFinder::follow_reference(const Json& root, const Json& schema) {
  const Json* reference = keyword_of(schema, "$ref");
  if (reference == nullptr || !reference->is_string()) return nullptr;
  const Json* target = find_by_pointer(root, reference->get_ref<const std::string&>());
  if (target == nullptr) work_left_ -= kFailureWork;
  return target;
}

unsigned ToolTypeFinder::possible_types(const Json& root, const Json& schema, int depth) {
  unsigned types = json_types::kAll;
  if (!may_visit(schema, depth)) return types;
  try {
    if (const Json* type = keyword_of(schema, "type")) types = types_named(*type);
  } catch (const Error&) {
    work_left_ -= kFailureWork;
  }
  if (const Json* target = follow_reference(root, schema))
    types &= possible_types(root, *target, depth + 1);
  const auto narrow_to_any = [&](const Json& list, const auto& types_of_one) {
    unsigned any = list.empty() ? json_types::kAll : 0;
    for (const Json& one : list) any |= types_of_one(one);
    work_left_ -= std::ssize(list);
    types &= any;
  };
  const auto of_part = [&](const Json& part) { return possible_types(root, part, depth + 1); };
  for (const Json& part : list_in(schema, "allOf")) types &= of_part(part);
  narrow_to_any(list_in(schema, "anyOf"), of_part);
  narrow_to_any(list_in(schema, "oneOf"), of_part);
  narrow_to_any(list_in(schema, "enum"), type_of_value);
  if (const Json* constant = keyword_of(schema, "const")) types &= type_of_value(*constant);
  const Json* nullable = keyword_of(schema, "nullable");
  return nullable != nullptr && *nullable == true ? types | json_types::kNull : types;
}

}  // namespace kbit::grammar
