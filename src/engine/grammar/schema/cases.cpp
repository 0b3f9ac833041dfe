#include "engine/grammar/schema/cases.h"

#include <numeric>
#include <set>
#include <string_view>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"

namespace kbit::grammar {
namespace {

Validator::PatternTest pattern_test_of(StringSets& sets) {
  return [&sets](std::string_view pattern, std::string_view text) {
    if (sets.contains(sets.matching(pattern), text)) return true;
    if (!sets.contains(sets.matching(pattern, StringSets::Reading::possible), text)) return false;
    throw error("JavaScript and Python may disagree on whether the pattern '{}' matches {}",
                pattern, dump_json(text))
        .cure(R"(list the characters in place of \d, \s or \w)");
  };
}

/// The types that are left once those with contradictory limits are removed.
unsigned consistent_types(const Case& whole) {
  Interval interval;
  Count length;
  Count items;
  Count properties;
  for (const Subschema* part : whole.parts) {
    interval = interval & part->interval;
    length = length & part->length;
    items = items & part->item_count;
    properties = properties & part->property_count & Count{part->required.empty() ? 0 : 1};
  }
  unsigned types = whole.types;
  if (interval.is_empty()) types &= ~(json_types::kInteger | json_types::kFraction);
  if (length.is_empty()) types &= ~json_types::kString;
  if (items.is_empty()) types &= ~json_types::kArray;
  if (properties.is_empty()) types &= ~json_types::kObject;
  for (const Subschema* other : whole.negated) {
    if (other->is_only_types()) types &= ~other->types;
  }
  return types;
}

}  // namespace

void Demand::simplify() {
  std::set<const Subschema*> seen;
  std::erase_if(all_of,
                [&](const Subschema* s) { return s->accepts_all() || !seen.insert(s).second; });
  seen.clear();
  std::erase_if(none_of,
                [&](const Subschema* s) { return s->types == 0 || !seen.insert(s).second; });
}

const Subschema* Case::lister() const {
  const Subschema* shortest = nullptr;
  for (const Subschema* part : parts) {
    if (!part->listed) continue;
    if (shortest == nullptr || part->listed->values.size() < shortest->listed->values.size())
      shortest = part;
  }
  return shortest;
}

std::vector<const Subschemas*> Case::exclusions_for(unsigned some_types) const {
  std::vector<const Subschemas*> found;
  for (const Subschemas& exclusion : exclusions) {
    unsigned shared = some_types;
    for (const Subschema* part : exclusion) shared &= part->types;
    if (shared != 0) found.push_back(&exclusion);
  }
  return found;
}

CaseSplitter::CaseSplitter(StringSets& sets, WorkBudget& budget)
    : budget_(budget), validator_(pattern_test_of(sets), budget) {}

Case CaseSplitter::copy_of(const Case& original) {
  budget_.spend(4 + original.exclusions.size() +
                (original.parts.size() + original.choices.size() + original.negated.size()) / 8);
  return original;
}

void CaseSplitter::add(Case& whole, const Subschema& schema) {
  budget_.spend(1 + schema.none_of.size() + schema.choices.size() + whole.parts.size() / 16);
  if (std::ranges::count(whole.parts, &schema) > 0) return;
  whole.parts.push_back(&schema);
  whole.types &= schema.types;
  whole.negated.insert(whole.negated.end(), schema.none_of.begin(), schema.none_of.end());
  for (const Choice& choice : schema.choices) whole.choices.push_back(&choice);
  for (const Subschema* part : schema.all_of) add(whole, *part);
}

Case CaseSplitter::with(const Case& whole, const Subschema& schema) {
  Case narrowed = copy_of(whole);
  add(narrowed, schema);
  return narrowed;
}

Case CaseSplitter::case_of(const Demand& demand) {
  Case whole{.negated = demand.none_of};
  for (const Subschema* schema : demand.all_of) add(whole, *schema);
  return whole;
}

void CaseSplitter::split(const Demand& demand, unsigned types,
                         const std::function<void(const Case&)>& visit) {
  Case whole = case_of(demand);
  whole.types &= types;
  split(std::move(whole), visit, 0);
}

void CaseSplitter::split(Case whole, const std::function<void(const Case&)>& visit, int depth) {
  constexpr int kMaxDepth = 256;
  if (depth > kMaxDepth) WorkBudget::fail();
  if (whole.lister() != nullptr) return visit(whole);
  whole.types = consistent_types(whole);
  if (whole.types == 0 || (depth > 0 && is_empty(whole, 1))) return;
  if (!whole.choices.empty()) {
    const Choice& choice = *whole.choices.front();
    whole.choices.erase(whole.choices.begin());
    for (size_t i = 0; i < choice.branches.size(); ++i) {
      Case branch = with(whole, *choice.branches[i]);
      for (size_t other = 0; choice.is_exclusive && other < choice.branches.size(); ++other) {
        if (other != i) branch.negated.push_back(choice.branches[other]);
      }
      split(std::move(branch), visit, depth + 1);
    }
    return;
  }
  // Any other value would be valid too, but is not what the author had in mind.
  if (whole.types == json_types::kAll &&
      std::ranges::any_of(whole.parts, &Subschema::lists_properties)) {
    whole.types = json_types::kObject;
  }
  while (!whole.negated.empty()) {
    const Subschema& schema = *whole.negated.back();
    whole.negated.pop_back();
    if (std::ranges::count(whole.parts, &schema) > 0) return;
    if (is_empty(with({whole.types, whole.parts}, schema), kLookAhead)) continue;
    const Case other = case_of({{&schema}});
    for (Case& violating : violating_applicators(whole, other))
      split(std::move(violating), visit, depth + 1);
    if (std::ranges::any_of(other.parts, &Subschema::has_limits)) {
      whole.exclusions.push_back(other.parts);
    } else {
      whole.types &= ~other.types;
    }
    if (whole.types == 0) return;
  }
  visit(whole);
}

std::vector<Case> CaseSplitter::violating_applicators(const Case& whole, const Case& other) {
  constexpr size_t kMaxPairedBranches = 4;
  std::vector<Case> cases;
  cases.reserve(other.negated.size() + other.choices.size());
  for (const Subschema* schema : other.negated) cases.push_back(with(whole, *schema));
  for (const Choice* choice : other.choices) {
    const Subschemas& branches = choice->branches;
    Subschemas& negated = cases.emplace_back(copy_of(whole)).negated;
    negated.insert(negated.end(), branches.begin(), branches.end());
    budget_.spend(branches.size());
    if (!choice->is_exclusive || branches.size() > kMaxPairedBranches) continue;
    for (size_t i = 0; i < branches.size(); ++i) {
      for (size_t j = 0; j < i; ++j) cases.push_back(with(with(whole, *branches[j]), *branches[i]));
    }
  }
  return cases;
}

bool CaseSplitter::holds(const Case& whole, const Json& value) {
  const auto by_own = [&](const Subschema* part) { return validator_.accepts_own(*part, value); };
  const auto by_all = [&](const Subschemas& parts) { return std::ranges::all_of(parts, by_own); };
  const auto by_choice = [&](const Choice* choice) { return validator_.accepts(*choice, value); };
  const auto by_schema = [&](const Subschema* other) { return validator_.accepts(*other, value); };
  budget_.spend(1);
  return (whole.types & type_of_value(value)) != 0 && by_all(whole.parts) &&
         std::ranges::none_of(whole.exclusions, by_all) &&
         std::ranges::all_of(whole.choices, by_choice) &&
         std::ranges::none_of(whole.negated, by_schema);
}

std::vector<const Json*> CaseSplitter::listed_values(const Case& whole) {
  std::vector<const Json*> values = whole.lister()->listed->values;
  std::erase_if(values, [&](const Json* value) { return !holds(whole, *value); });
  return values;
}

bool CaseSplitter::is_empty(Demand demand, int look_ahead) {
  budget_.spend(2 + demand.all_of.size() + demand.none_of.size());
  demand.simplify();
  std::pair key{std::move(demand), look_ahead};
  if (const auto known = emptiness_.find(key); known != emptiness_.end()) return known->second;
  const bool verdict = is_empty(case_of(key.first), look_ahead);
  budget_.keep(160 + 8 * (key.first.all_of.size() + key.first.none_of.size()));
  return emptiness_[std::move(key)] = verdict;
}

bool CaseSplitter::is_empty(const Case& whole, int look_ahead) {
  budget_.spend(1 + whole.parts.size() + whole.negated.size() * (1 + whole.parts.size() / 8) / 8);
  const unsigned types = consistent_types(whole);
  const auto is_required = [&](const Subschema* other) {
    return std::ranges::count(whole.parts, other) > 0;
  };
  if (types == 0 || std::ranges::any_of(whole.negated, is_required)) return true;
  if (const Subschema* lister = whole.lister()) {
    return std::ranges::none_of(lister->listed->values,
                                [&](const Json* value) { return holds(whole, *value); });
  }
  if (look_ahead == 0) return false;
  if (types == json_types::kObject && has_impossible_property(whole, look_ahead - 1)) return true;
  if (look_ahead == 1) return false;
  const Case own{types, whole.parts};
  return std::ranges::any_of(whole.choices, [&](const Choice* choice) {
    return std::ranges::all_of(choice->branches, [&](const Subschema* branch) {
      return is_empty(with(own, *branch), look_ahead - 1);
    });
  });
}

bool CaseSplitter::has_impossible_property(const Case& whole, int look_ahead) {
  for (const Subschema* requiring : whole.parts) {
    for (const std::string_view name : requiring->required) {
      Demand value;
      for (const Subschema* part : whole.parts) {
        for (const Subschema* schema : validator_.property_schemas(*part, name))
          value.all_of.push_back(schema);
      }
      if (value.all_of.size() == 1 && value.all_of[0]->types == 0) return true;
      if (value.all_of.size() > 1 && is_empty(std::move(value), look_ahead)) return true;
    }
  }
  return false;
}

std::vector<std::vector<size_t>> usual_subsets(size_t size) {
  constexpr size_t kMaxPaired = 6;
  std::vector<std::vector<size_t>> subsets(1);
  for (size_t i = 0; i < size; ++i) subsets.push_back({i});
  for (size_t i = 0; size > 2 && size <= kMaxPaired && i < size; ++i) {
    for (size_t j = 0; j < i; ++j) subsets.push_back({j, i});
  }
  if (size > 1) {
    std::vector<size_t>& whole = subsets.emplace_back(size);
    std::iota(whole.begin(), whole.end(), 0);
  }
  return subsets;
}

}  // namespace kbit::grammar
