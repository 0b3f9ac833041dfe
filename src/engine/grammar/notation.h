#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "base/json.h"
#include "engine/grammar/grammar.h"
#include "engine/grammar/numbers.h"
#include "engine/grammar/string_rules.h"
#include "engine/grammar/string_sets.h"
#include "engine/grammar/work_budget.h"
#include "text/output/tool_syntax.h"

namespace kbit::grammar {

/// Where a value stands in a tool call. In JSON, every value is `nested`, or within an item of an
/// array with `uniqueItems`. There each value has only one spelling, apart from white space.
enum class Place { arguments, bare_parameter, nested, unique_item };

/// How the values that a schema describes are written: as JSON, or in a tool call's own syntax.
/// Methods that take a node `from` return the node after what they match.
class Notation {
 public:
  /// The grammar must outlive the notation.
  explicit Notation(Grammar& grammar, text::ArgumentSyntax syntax = {});
  Notation(const Notation&) = delete;
  Notation& operator=(const Notation&) = delete;

  Grammar& grammar() const { return g_; }
  const text::ArgumentSyntax& syntax() const { return syntax_; }
  /// All schemas that are compiled in this notation share these two.
  WorkBudget& budget() { return budget_; }
  StringSets& sets() { return sets_; }
  /// The place of a whole value, and the place of a member of an object that is at `place`.
  Place outer_place() const;
  Place place_within(Place place) const;

  Node add_constants(Node from, std::span<const Json* const> values, Place place);
  /// No string contains the marker that would end it or its parameter.
  Rule string_rule(const Strings& strings, Place place);
  Rule number_rule(const Numbers& numbers, Place place);

  // An array or object at `place` is written with the next three, which take the `marks` for
  // distinct items. A comma includes the white space after it, and a closing bracket that before.
  Node open(Node from, char bracket, Place place, Marks item_marks = 0);
  Node separate(Node from, Place place, Marks item_marks = 0);
  Node close(Node from, char bracket, Place place, Marks item_marks = 0);
  Node add_space(Node from, Place place);

  /// Puts the keys of an object into the order in which the model writes them.
  void order_keys(std::vector<std::string_view>& keys, Place place);
  // These two match a key of an object at `place`, with all that comes before its value.
  Rule key_rule(std::string_view key, Place place);
  Rule key_rule(Strings keys, Place place, Marks item_marks);
  /// Matches what follows the value of a member.
  Node end_member(Node from, Place place);

 private:
  struct StringStyle {
    std::string quote;
    Escaping escaping;
  };

  bool has_bare_keys(Place place) const;
  std::vector<StringStyle> string_styles(Place place) const;
  /// Returns the texts that stand for a value that is no array or object.
  std::vector<std::string> spellings(const Json& value, Place place) const;
  Node add_structure(Node from, const Json& value, Place place);
  Node add_marked(Node from, char byte, Marks added);
  /// Leads from the end of a key to the end of its `rule`.
  void end_key(Node from, Rule rule, Place place, Marks item_marks);

  Grammar& g_;
  text::ArgumentSyntax syntax_;
  /// The text that must not occur in a string. It is empty if only a special token ends one.
  std::string marker_;
  Rule space_;
  WorkBudget budget_;
  StringSets sets_{budget_};
  StringRules string_rules_{g_, sets_};
  std::map<std::pair<Strings, Place>, Rule> strings_;
  std::map<std::pair<Numbers, bool>, Rule> numbers_;
  std::map<std::pair<std::string, Place>, Rule> named_keys_;
  std::map<std::tuple<Strings, Place, Marks>, Rule> other_keys_;
  /// Within unique items, keys come in the order in which they were first seen.
  std::map<std::string, size_t> key_ranks_;
};

}  // namespace kbit::grammar
