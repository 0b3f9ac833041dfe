#include "engine/grammar/schema/compiler.h"

#include <algorithm>
#include <array>
#include <set>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "engine/grammar/schema/scalars.h"

namespace kbit::grammar {

Rule SchemaCompiler::rule_for(Demand demand, Place place) {
  const size_t size = demand.all_of.size() + demand.none_of.size();
  notation_.budget().spend(2 + size);
  demand.simplify();
  const auto [entry, is_new] = rules_.try_emplace({std::move(demand), place});
  if (is_new) {
    notation_.budget().keep(160 + 16 * size);
    entry->second = g_.new_rule();
    pending_.push_back(entry);
  }
  return entry->second;
}

void SchemaCompiler::finish() {
  while (!pending_.empty()) {
    const Rules::iterator next = pending_.back();
    pending_.pop_back();
    fill(next->second, next->first.first, next->first.second);
  }
}

void SchemaCompiler::fill(Rule rule, const Demand& demand, Place place) {
  static const std::array<Json, 3> kLiterals{Json(nullptr), Json(true), Json(false)};
  constexpr int kWorkPerCase = 48;
  const bool is_bare = place == Place::bare_parameter;
  const Rule unpadded = is_bare ? g_.new_rule() : rule;
  if (is_bare)
    g_.link(g_.literal(g_.call(rule.start, unpadded), notation_.syntax().padding), rule.end());
  std::vector<const Json*> constants;
  std::set<const Json*> seen;
  const auto add_constant = [&](const Json* value) {
    if (seen.insert(value).second) constants.push_back(value);
  };
  cases_.split(demand, json_types::kAll, [&](const Case& whole) {
    notation_.budget().spend(kWorkPerCase);
    if (whole.lister() != nullptr) {
      std::ranges::for_each(cases_.listed_values(whole), add_constant);
    } else if (is_bare && (whole.types & json_types::kString) != 0 &&
               strings_of(whole, notation_.sets(), notation_.budget()) == std::vector{Strings{}}) {
      // Any string includes every other text, with or without padding.
      g_.call(rule.start, rule.end(), notation_.string_rule({}, place));
    } else {
      for (const Json& value : kLiterals) {
        if (cases_.holds(whole, value)) add_constant(&value);
      }
      add_case(unpadded, place, whole);
    }
  });
  if (!constants.empty())
    g_.link(notation_.add_constants(unpadded.start, constants, place), unpadded.end());
}

void SchemaCompiler::add_case(Rule rule, Place place, const Case& whole) {
  WorkBudget& budget = notation_.budget();
  const auto has = [&](unsigned types) { return (whole.types & types) != 0; };
  if (has(json_types::kInteger | json_types::kFraction)) {
    for (const Numbers& numbers : numbers_of(whole, budget))
      g_.call(rule.start, rule.end(), notation_.number_rule(numbers, place));
  }
  if (has(json_types::kString)) {
    for (const Strings& strings : strings_of(whole, notation_.sets(), budget))
      g_.call(rule.start, rule.end(), notation_.string_rule(strings, place));
  }
  if (has(json_types::kArray)) add_arrays(*this, rule, place, whole);
  if (has(json_types::kObject)) add_objects(*this, rule, place, whole);
}

void refuse_excluded_list(const Subschema& schema, unsigned type) {
  if (!schema.listed || (schema.types & type) == 0) return;
  throw error(
      "the schema keywords 'not', 'oneOf' and 'if' cannot rule out an array or object that 'enum' "
      "or 'const' lists")
      .cure("describe it with maxItems, maxProperties or properties");
}

}  // namespace kbit::grammar
