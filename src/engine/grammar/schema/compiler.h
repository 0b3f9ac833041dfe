#pragma once

#include <map>
#include <utility>
#include <vector>

#include "engine/grammar/notation.h"
#include "engine/grammar/schema/cases.h"

namespace kbit::grammar {

/// Compiles combinations of the subschemas of one document to rules.
class SchemaCompiler {
 public:
  explicit SchemaCompiler(Notation& notation)
      : notation_(notation), g_(notation.grammar()), cases_(notation.sets(), notation.budget()) {}

  Notation& notation() const { return notation_; }
  CaseSplitter& cases() { return cases_; }
  /// Returns the rule for the values of `demand`, which stays empty until `finish`.
  Rule rule_for(Demand demand, Place place);
  void finish();

 private:
  using Rules = std::map<std::pair<Demand, Place>, Rule>;

  void fill(Rule rule, const Demand& demand, Place place);
  /// Adds the numbers, strings, arrays and objects of a case that lists no values.
  void add_case(Rule rule, Place place, const Case& whole);

  Notation& notation_;
  Grammar& g_;
  CaseSplitter cases_;
  Rules rules_;
  /// A work list replaces recursion, since a chain of references could overflow the stack.
  std::vector<Rules::iterator> pending_;
};

// These two add the arrays and the objects of a case to `rule`.
void add_arrays(SchemaCompiler& compiler, Rule rule, Place place, const Case& whole);
void add_objects(SchemaCompiler& compiler, Rule rule, Place place, const Case& whole);

/// Throws an Error if `schema`, which a value must violate, lists arrays or objects of `type`.
void refuse_excluded_list(const Subschema& schema, unsigned type);

}  // namespace kbit::grammar
