#include "engine/grammar/output_constraint.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "engine/grammar/json_schema.h"
#include "engine/grammar/string_rules.h"

namespace kbit::grammar {
namespace {

OutputConstraint read_constraint(const std::string& key, const Json& value) {
  using Kind = OutputConstraint::Kind;
  const auto is_text = [](const Json& v) {
    return v.is_string() && !v.get_ref<const std::string&>().empty();
  };
  const auto require = [&](bool holds, const char* expected) {
    if (!holds) throw error("structured_outputs.{} must be {}", key, expected);
  };
  if (key == "choice") {
    require(value.is_array() && !value.empty() && std::ranges::all_of(value, is_text),
            "a list of texts, none of them empty");
    return {&value, Kind::choice};
  }
  if (key == "regex") {
    require(is_text(value), "a regular expression");
    return {&value, Kind::regex};
  }
  if (key == "json_object") {
    require(value == true, "true or false");
    return OutputConstraint::owning({{"type", "object"}});
  }
  if (key != "json") {
    throw error("structured_outputs.{} is not supported", key).cure("use choice, regex or json");
  }
  require(value.is_object() || value.is_string(), "a JSON Schema, or its text");
  if (value.is_object()) return {&value};
  return OutputConstraint::owning(
      parse_json_as_spelled(value.get_ref<const std::string&>(), "structured_outputs.json"));
}

}  // namespace

OutputConstraint OutputConstraint::owning(Json schema) {
  const auto owned = std::make_shared<const Json>(std::move(schema));
  return {.value = owned.get(), .storage = owned};
}

OutputConstraint OutputConstraint::from_structured_outputs(const Json& given) {
  if (!given.is_object()) throw error("structured_outputs must be an object");
  OutputConstraint constraint;
  int count = 0;
  for (const auto& [key, value] : given.get_ref<const Json::object_t&>()) {
    // vLLM's other members are off by default, and kbit has no second back end to fall back to.
    if (value.is_null() || value == false || key == "disable_fallback") continue;
    constraint = read_constraint(key, value);
    ++count;
  }
  if (count != 1) {
    throw error("structured_outputs has {} constraints", count)
        .cure("give exactly one of choice, regex and json");
  }
  return constraint;
}

Rule add_constraint(Grammar& grammar, const OutputConstraint& constraint) {
  const Json& value = *constraint.value;
  const Rule rule = grammar.new_rule();
  if (constraint.kind == OutputConstraint::Kind::schema) {
    // Tokenizers that put a space before every text make the model want one.
    const Node padded = grammar.literal(rule.start, " ");
    grammar.link(rule.start, padded);
    grammar.call(padded, rule.end(), add_schema(grammar, value));
  } else if (constraint.kind == OutputConstraint::Kind::choice) {
    grammar.one_of(rule.start, rule.end(), value.get<std::vector<std::string>>());
  } else {
    WorkBudget budget(grammar.memory().sibling());
    StringSets sets(budget);
    const auto& pattern = value.get_ref<const std::string&>();
    const StringSets::Id set = sets.matching(pattern, StringSets::Reading::certain, true);
    if (sets.automaton(set).empty() || sets.automaton(set)[0].edges.empty())
      throw error("the regular expression '{}' matches no text that is not empty", pattern);
    grammar.link(StringRules(grammar, sets).add(rule.start, {set}, Escaping::none), rule.end());
  }
  return rule;
}

}  // namespace kbit::grammar
