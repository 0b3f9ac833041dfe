// Splits combinations of schemas into cases that have only the schemas' own assertions.
#pragma once

#include <algorithm>
#include <compare>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "base/json.h"
#include "engine/grammar/schema/schema.h"
#include "engine/grammar/schema/validator.h"
#include "engine/grammar/string_sets.h"
#include "engine/grammar/work_budget.h"

namespace kbit::grammar {

/// The values that are valid under all schemas of `all_of`, and under none of `none_of`.
struct Demand {
  /// Removes repetitions and the schemas that limit nothing.
  void simplify();
  auto operator<=>(const Demand&) const = default;

  Subschemas all_of;
  Subschemas none_of;
};

/// One term of the disjunctive normal form of a Demand.
struct Case {
  /// A schema of `parts` that lists its values, or null.
  const Subschema* lister() const;
  /// The exclusions that a value of one of `some_types` could fall under.
  std::vector<const Subschemas*> exclusions_for(unsigned some_types) const;

  unsigned types = json_types::kAll;
  /// A value satisfies the own assertions of all these schemas.
  Subschemas parts;
  /// In each exclusion, a value violates an own assertion of at least one schema.
  std::vector<Subschemas> exclusions;
  /// What is not yet split. A finished case has these only if it has a `lister`.
  std::vector<const Choice*> choices;
  Subschemas negated;
};

class CaseSplitter {
 public:
  CaseSplitter(StringSets& sets, WorkBudget& budget);

  Validator& validator() { return validator_; }
  /// Visits cases that hold only values of `demand`, and all of them that kbit can write.
  void split(const Demand& demand, unsigned types, const std::function<void(const Case&)>& visit);
  /// Whether it is evident that no value meets `demand`.
  bool is_empty(Demand demand) { return is_empty(std::move(demand), kLookAhead); }
  bool holds(const Case& whole, const Json& value);
  /// The values of the case's `lister` that are in the case.
  std::vector<const Json*> listed_values(const Case& whole);

 private:
  /// How many levels of properties and choices the search for a contradiction descends.
  static constexpr int kLookAhead = 3;

  Case copy_of(const Case& original);
  /// Adds `schema`, and all that it refers to with `allOf`.
  void add(Case& whole, const Subschema& schema);
  Case with(const Case& whole, const Subschema& schema);
  Case case_of(const Demand& demand);
  void split(Case whole, const std::function<void(const Case&)>& visit, int depth);
  /// The cases in which a value of `whole` violates one of the applicators of `other`.
  std::vector<Case> violating_applicators(const Case& whole, const Case& other);
  bool is_empty(Demand demand, int look_ahead);
  bool is_empty(const Case& whole, int look_ahead);
  bool has_impossible_property(const Case& whole, int look_ahead);

  WorkBudget& budget_;
  Validator validator_;
  std::map<std::pair<Demand, int>, bool> emptiness_;
};

/// Returns subsets of the indices below `size`, the smallest first: all of them if they are few,
/// and otherwise the small ones and the whole.
std::vector<std::vector<size_t>> usual_subsets(size_t size);

/// Applies exclusions to a set of values of one type, which becomes a union of sets. `violations`
/// returns the subsets of a set that violate the own assertions of a schema.
template <class Set, class Violations>
std::vector<Set> excluding(Set whole, const std::vector<const Subschemas*>& exclusions,
                           WorkBudget& budget, const Violations& violations) {
  constexpr size_t kMaxSets = 4096;
  std::vector<Set> sets{std::move(whole)};
  for (const Subschemas* exclusion : exclusions) {
    std::vector<Set> narrowed;
    for (const Set& set : sets) {
      budget.spend(exclusion->size() * (8 + exclusions.size()));
      const size_t before = narrowed.size();
      for (const Subschema* part : *exclusion) {
        for (Set& subset : violations(set, *part)) narrowed.push_back(std::move(subset));
      }
      // A set that lies outside the exclusion as a whole needs no subsets beside it.
      if (std::find(narrowed.begin() + before, narrowed.end(), set) != narrowed.end()) {
        narrowed.resize(before);
        narrowed.push_back(set);
      }
      if (narrowed.size() > kMaxSets) WorkBudget::fail();
    }
    sets = std::move(narrowed);
  }
  return sets;
}

}  // namespace kbit::grammar
