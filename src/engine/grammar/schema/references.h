#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "base/json.h"
#include "engine/grammar/work_budget.h"

namespace kbit::grammar {

/// Returns what a URI fragment that is a JSON Pointer, such as `#/$defs/a%20b`, selects in `root`,
/// or null.
const Json* find_by_pointer(const Json& root, std::string_view fragment);

/// Resolves the `$ref`s of one document, which may point to its parts by path, `$id` or `$anchor`.
class References {
 public:
  /// `draft` is the number of the document's draft, or its year.
  References(const Json& document, int draft, WorkBudget& budget);

  /// Returns the target of the `$ref` of `schema`. Throws an Error if it is not in the document.
  const Json& target_of(const Json& schema);

 private:
  /// Notes the identifiers and references in `value`. The keys of a map are names, not keywords.
  void scan(const Json& value, const std::string* base, bool is_map);
  /// Notes the identifiers of `schema` itself, and returns the base URI within it.
  const std::string* identify(const Json& schema, const std::string* base);

  int draft_;
  WorkBudget& budget_;
  /// The schemas that have a URI. That of an anchor has a fragment.
  std::map<std::string, const Json*> identified_;
  const std::string* root_base_;
  /// The base URI of each schema that has a `$ref`.
  std::map<const Json*, const std::string*> bases_;
  std::map<std::pair<const std::string*, std::string_view>, const Json*> targets_;
};

}  // namespace kbit::grammar
