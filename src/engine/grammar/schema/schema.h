// What a JSON Schema means. Constrained decoding and validation both work from this form, so only
// its reader knows the keywords and how the drafts spell them.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"
#include "engine/grammar/grammar.h"
#include "engine/grammar/numbers.h"
#include "engine/grammar/schema/values.h"
#include "engine/grammar/work_budget.h"

namespace kbit::grammar {

struct Subschema;
using Subschemas = std::vector<const Subschema*>;

/// An `anyOf`, or a `oneOf` if it is exclusive.
struct Choice {
  Subschemas branches;
  bool is_exclusive = false;
};

/// The values of an `enum` or a `const`.
struct ValueList {
  std::vector<const Json*> values;
  std::set<std::string> canonical_texts;
};

/// A schema within a document, with its references resolved. A limit on one type of value says
/// nothing about the others. A null pointer stands for a keyword that is absent.
struct Subschema {
  bool has_applicators() const { return !all_of.empty() || !none_of.empty() || !choices.empty(); }
  /// Whether every value of the `types` is valid.
  bool is_only_types() const { return !has_limits && !has_applicators(); }
  bool accepts_all() const { return types == json_types::kAll && is_only_types(); }

  // The applicators apply other schemas to the same value. They never lead in a circle. `$ref`,
  // `if`, `nullable` and the dependencies are written in their terms.
  Subschemas all_of;
  Subschemas none_of;
  std::vector<Choice> choices;

  // The members that follow are the schema's own assertions.
  unsigned types = json_types::kAll;
  /// Whether any member after this one is set.
  bool has_limits = false;
  std::optional<ValueList> listed;

  Interval interval;
  std::optional<long double> multiple_of;

  Count length;
  std::optional<std::string_view> pattern;
  /// A format guides generation, but makes no value invalid.
  std::string_view format;

  Count item_count;
  Subschemas prefix_items;
  const Subschema* items = nullptr;
  bool has_unique_items = false;
  const Subschema* contains = nullptr;
  Count contains_count{1};

  Count property_count;
  bool lists_properties = false;
  std::vector<std::string_view> property_order;
  std::map<std::string_view, const Subschema*> properties;
  std::vector<std::pair<std::string_view, const Subschema*>> pattern_properties;
  const Subschema* additional_properties = nullptr;
  const Subschema* property_names = nullptr;
  std::vector<std::string_view> required;
};

/// A JSON Schema of draft 4 to 2020-12, with OpenAPI's `nullable`. As the standard says, keywords
/// that no draft defines are annotations.
class Schema {
 public:
  /// `document` must outlive the schema. Throws an Error that names any keyword that is malformed
  /// or not implemented.
  Schema(const Json& document, WorkBudget& budget);
  Schema(const Schema&) = delete;
  Schema& operator=(const Schema&) = delete;

  const Subschema& root() const { return *root_; }
  /// All regular expressions in the schema.
  std::set<std::string_view> patterns() const;

 private:
  std::deque<Subschema> subschemas_;
  const Subschema* root_;
};

}  // namespace kbit::grammar
