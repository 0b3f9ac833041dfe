#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "engine/grammar/regex.h"
#include "engine/grammar/work_budget.h"

namespace kbit::grammar {

/// Regular sets of strings, closed under union, intersection and complement. A set is a Boolean
/// formula over the nodes of NFAs, and its automaton is built on demand from its derivatives
/// (Brzozowski, 1964): the derivative by a character is the set of what may follow it.
class StringSets {
 public:
  using Id = std::int32_t;
  static constexpr Id kNothing = 0;
  static constexpr Id kAnything = 1;

  /// Where ECMAScript and Python disagree on a pattern, a set holds the strings that match in both,
  /// or all that may match in either.
  enum class Reading { certain, possible };

  /// An NFA over characters without dead ends. State 0 is its start, and the empty set has none.
  struct State {
    bool accepts = false;
    std::vector<std::pair<Characters, std::int32_t>> edges;
    /// The lengths of the shortest and the longest way to the end of a string.
    Count rest;
  };
  using Automaton = std::vector<State>;

  explicit StringSets(WorkBudget& budget);

  /// The strings in which `pattern` occurs, or with `is_whole` those that it matches as a whole.
  Id matching(std::string_view pattern, Reading reading = Reading::certain, bool is_whole = false);
  Id listed(std::span<const std::string_view> words);
  Id both(Id first, Id second) { return combine(Kind::all_of, {first, second}); }
  Id all_but(Id set);

  bool contains(Id set, std::string_view text);
  const Automaton& automaton(Id set);

 private:
  enum class Kind { nothing, anything, empty_string, read, any_of, all_of, negation };
  static constexpr Id kEmptyString = 2;

  struct Formula {
    auto operator<=>(const Formula&) const = default;

    Kind kind;
    /// The operands, or for `read` the NFA's node.
    std::vector<Id> parts;
  };

  struct NfaNode {
    enum class Kind { fork, read, at_start, accept, lookahead, negative_lookahead };

    Kind kind;
    /// For `read` an index into `classes_`, for `accept` the set that the rest of the string must
    /// be in, and for a lookahead the node that it starts at.
    std::int32_t operand = 0;
    std::vector<std::int32_t> next;
  };

  /// The derivatives for all characters: each entry holds from its character up to the next one's.
  using Derivatives = std::vector<std::pair<char32_t, Id>>;

  std::int32_t add_node(NfaNode node);
  std::int32_t add_read(const Characters& characters, std::int32_t next);
  /// Thompson's construction, from the end backwards. Returns the node that `regex` starts at.
  std::int32_t add_regex(const Regex& regex, Reading reading, std::int32_t next);
  std::int32_t add_repeat(const Regex& regex, Reading reading, std::int32_t next);
  /// The set of the strings that lead from `node` to a match.
  Id closure(std::int32_t node, bool is_at_start);

  Id intern(Formula formula);
  Id combine(Kind kind, const std::vector<Id>& parts);
  const Derivatives& derivatives(Id set);
  Id derivative(Id set, char32_t code);
  /// Splits a set into the terms of its disjunctive normal form, which avoids the exponential size
  /// of a DFA (Antimirov, 1996).
  std::vector<Id> alternatives(Id set);

  WorkBudget& budget_;
  std::vector<NfaNode> nodes_;
  std::map<Characters, std::int32_t> class_ids_;
  std::vector<const Characters*> classes_;
  std::map<Formula, Id> ids_;
  std::vector<const Formula*> formulas_;
  std::vector<bool> holds_empty_string_;
  std::map<std::tuple<std::string, Reading, bool>, Id> patterns_;
  std::map<std::pair<std::int32_t, bool>, Id> closures_;
  /// The nodes whose closures are being computed.
  std::vector<std::int32_t> open_closures_;
  int derivative_depth_ = 0;
  std::map<Id, Derivatives> derivatives_;
  std::map<Id, Automaton> automata_;
};

/// The strings of a set that have a length within limits.
struct Strings {
  auto operator<=>(const Strings&) const = default;

  StringSets::Id set = StringSets::kAnything;
  Count length;
};

}  // namespace kbit::grammar
