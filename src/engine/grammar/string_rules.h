#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "engine/grammar/grammar.h"
#include "engine/grammar/json_scalars.h"
#include "engine/grammar/string_sets.h"

namespace kbit::grammar {

/// Adds sets of strings to a grammar, as the text between the quotes.
class StringRules {
 public:
  StringRules(Grammar& grammar, StringSets& sets) : g_(grammar), sets_(sets) {}

  /// Matches the `strings` that do not contain `marker`, and returns the node after them. The
  /// marker's first byte must not recur in it.
  Node add(Node from, const Strings& strings, Escaping escaping, std::string_view marker = {});
  /// Matches one of `characters`.
  Rule character_rule(const Characters& characters, Escaping escaping);

 private:
  void add_edge(Node from, Node to, const Characters& characters, Escaping escaping);
  /// Builds the product of the set's automaton and a counter of characters.
  Node add_automaton(Node from, const Strings& strings, Escaping escaping,
                     std::string_view excluded);
  Node add_text_without_marker(Node from, Count length, Escaping escaping, std::string_view marker);

  Grammar& g_;
  StringSets& sets_;
  std::map<std::pair<Characters, Escaping>, Rule> characters_;
};

}  // namespace kbit::grammar
