#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "base/json.h"
#include "engine/grammar/schema/schema.h"
#include "engine/grammar/work_budget.h"

namespace kbit::grammar {

/// Returns the schemas that `schema` itself has for a property that it does not list, given which
/// of its patterns match the name.
Subschemas unlisted_property_schemas(const Subschema& schema,
                                     const std::function<bool(std::string_view)>& matches);

/// Validates values against schemas.
class Validator {
 public:
  /// Says whether a regular expression occurs in a text.
  using PatternTest = std::function<bool(std::string_view pattern, std::string_view text)>;

  Validator(PatternTest matches, WorkBudget& budget)
      : matches_(std::move(matches)), budget_(budget) {}

  bool accepts(const Subschema& schema, const Json& value);
  bool accepts(const Choice& choice, const Json& value);
  /// Checks only the schema's own assertions, and not its applicators.
  bool accepts_own(const Subschema& schema, const Json& value);
  /// Checks only the schema's `propertyNames`.
  bool accepts_name(const Subschema& schema, std::string_view name);
  /// Returns the schemas that `schema` itself has for the value of a property.
  Subschemas property_schemas(const Subschema& schema, std::string_view name);

 private:
  bool accepts_array(const Subschema& schema, const Json& array);
  bool accepts_object(const Subschema& schema, const Json& object);
  std::string paid_canonical_text(const Json& value);

  PatternTest matches_;
  WorkBudget& budget_;
  int depth_ = 0;
};

}  // namespace kbit::grammar
