#include "engine/grammar/string_sets.h"

#include <algorithm>
#include <set>

#include "base/utf8.h"

namespace kbit::grammar {
namespace {

/// The limit on the recursion through formulas, which lookaheads can nest without end.
constexpr int kMaxFormulaDepth = 100;

bool is_anchored(const Regex& regex) {
  if (regex.kind == Regex::Kind::choice) return std::ranges::all_of(regex.parts, is_anchored);
  if (regex.kind != Regex::Kind::sequence) return regex.kind == Regex::Kind::start;
  return !regex.parts.empty() && is_anchored(regex.parts[0]);
}

/// Fills in the lengths of the ways to the end, and removes the edges to states that have none.
void trim_automaton(StringSets::Automaton& states) {
  std::vector<std::vector<std::int32_t>> sources(states.size());
  std::vector<std::int32_t> found;
  for (std::int32_t at = 0; at < std::ssize(states); ++at) {
    for (const auto& [characters, to] : states[at].edges) sources[to].push_back(at);
    states[at].rest = {states[at].accepts ? 0 : Count::kUnlimited, Count::kUnlimited};
    if (states[at].accepts) found.push_back(at);
  }
  const auto is_dead = [&](std::int32_t at) { return states[at].rest.min == Count::kUnlimited; };
  for (size_t i = 0; i < found.size(); ++i) {
    for (const std::int32_t source : sources[found[i]]) {
      if (!is_dead(source)) continue;
      states[source].rest.min = states[found[i]].rest.min + 1;
      found.push_back(source);
    }
  }
  if (is_dead(0)) return states.clear();

  // A state that reaches a cycle never comes up in this topological order.
  std::vector<size_t> unknown_edges(states.size());
  std::vector<std::int32_t> known;
  for (const std::int32_t at : found) {
    std::erase_if(states[at].edges, [&](const auto& edge) { return is_dead(edge.second); });
    unknown_edges[at] = states[at].edges.size();
    if (unknown_edges[at] == 0) known.push_back(at);
  }
  for (size_t i = 0; i < known.size(); ++i) {
    StringSets::State& state = states[known[i]];
    state.rest.max = 0;
    for (const auto& [characters, to] : state.edges)
      state.rest.max = std::max(state.rest.max, states[to].rest.max + 1);
    for (const std::int32_t source : sources[known[i]]) {
      if (--unknown_edges[source] == 0) known.push_back(source);
    }
  }
}

}  // namespace

StringSets::StringSets(WorkBudget& budget) : budget_(budget) {
  for (const Kind kind : {Kind::nothing, Kind::anything, Kind::empty_string}) intern({kind});
}

std::int32_t StringSets::add_node(NfaNode node) {
  budget_.keep(128);
  nodes_.push_back(std::move(node));
  return static_cast<std::int32_t>(nodes_.size() - 1);
}

std::int32_t StringSets::add_read(const Characters& characters, std::int32_t next) {
  budget_.spend(characters.size() / 8);
  const auto [entry, is_new] = class_ids_.try_emplace(characters, std::ssize(classes_));
  if (is_new) {
    budget_.keep(96 + 8 * characters.size());
    classes_.push_back(&entry->first);
  }
  return add_node({NfaNode::Kind::read, entry->second, {next}});
}

std::int32_t StringSets::add_repeat(const Regex& regex, Reading reading, std::int32_t next) {
  const Regex& part = regex.parts[0];
  std::int32_t at = next;
  if (regex.count.is_limited()) {
    for (std::int64_t i = regex.count.min; i < regex.count.max; ++i)
      at = add_node({NfaNode::Kind::fork, 0, {add_regex(part, reading, at), next}});
  } else {
    at = add_node({NfaNode::Kind::fork, 0, {next}});
    const std::int32_t again = add_regex(part, reading, at);
    nodes_[at].next.push_back(again);
  }
  for (std::int64_t i = 0; i < regex.count.min; ++i) at = add_regex(part, reading, at);
  return at;
}

std::int32_t StringSets::add_regex(const Regex& regex, Reading reading, std::int32_t next) {
  using NodeKind = NfaNode::Kind;
  budget_.spend(1);
  const bool is_certain = reading == Reading::certain;
  const auto accept = [&](Id rest) { return add_node({NodeKind::accept, rest}); };
  switch (regex.kind) {
    case Regex::Kind::characters:
      return add_read(is_certain ? regex.certain : regex.possible, next);
    case Regex::Kind::sequence:
      for (size_t i = regex.parts.size(); i-- > 0;) next = add_regex(regex.parts[i], reading, next);
      return next;
    case Regex::Kind::choice: {
      NfaNode fork{NodeKind::fork};
      for (const Regex& part : regex.parts) fork.next.push_back(add_regex(part, reading, next));
      return fork.next.size() == 1 ? fork.next[0] : add_node(std::move(fork));
    }
    case Regex::Kind::repeat:
      return add_repeat(regex, reading, next);
    case Regex::Kind::start:
      return add_node({NodeKind::at_start, 0, {next}});
    case Regex::Kind::end: {
      std::int32_t end = accept(kEmptyString);
      // Python's $ also matches before a last newline.
      if (!is_certain) end = add_node({NodeKind::fork, 0, {end, add_read({{'\n', '\n'}}, end)}});
      return add_node({NodeKind::lookahead, end, {next}});
    }
    case Regex::Kind::lookahead:
      return add_node(
          {NodeKind::lookahead, add_regex(regex.parts[0], reading, accept(kAnything)), {next}});
    case Regex::Kind::negative_lookahead:
      break;
  }
  const Reading opposite = is_certain ? Reading::possible : Reading::certain;
  const std::int32_t ahead = add_regex(regex.parts[0], opposite, accept(kAnything));
  return add_node({NodeKind::negative_lookahead, ahead, {next}});
}

StringSets::Id StringSets::matching(std::string_view pattern, Reading reading, bool is_whole) {
  budget_.spend(1 + pattern.size() / 16);
  std::tuple key{std::string(pattern), reading, is_whole};
  if (const auto known = patterns_.find(key); known != patterns_.end()) return known->second;
  const Regex regex = Regex::parse(pattern);
  budget_.keep(128 + 16 * pattern.size());
  const std::int32_t end = add_node({NfaNode::Kind::accept, is_whole ? kEmptyString : kAnything});
  std::int32_t start = add_regex(regex, reading, end);
  if (!is_whole && !is_anchored(regex)) {
    start = add_node({NfaNode::Kind::fork, 0, {start}});
    const std::int32_t skip = add_read({{0, kLastCharacter}}, start);
    nodes_[start].next.push_back(skip);
  }
  return patterns_[std::move(key)] = closure(start, true);
}

StringSets::Id StringSets::listed(std::span<const std::string_view> words) {
  const std::int32_t root = add_node({NfaNode::Kind::fork});
  const std::int32_t end = add_node({NfaNode::Kind::accept, kEmptyString});
  std::map<std::pair<std::int32_t, char32_t>, std::int32_t> children;
  for (std::string_view word : words) {
    budget_.spend_on_text(word.size());
    std::int32_t at = root;
    while (!word.empty()) {
      const utf8::Character character = utf8::first(word);
      word.remove_prefix(character.length);
      const auto [child, is_new] = children.try_emplace({at, character.code});
      if (is_new) {
        child->second = add_node({NfaNode::Kind::fork});
        const std::int32_t read = add_read({{character.code, character.code}}, child->second);
        nodes_[at].next.push_back(read);
      }
      at = child->second;
    }
    nodes_[at].next.push_back(end);
  }
  return closure(root, true);
}

StringSets::Id StringSets::closure(std::int32_t node, bool is_at_start) {
  if (const auto known = closures_.find({node, is_at_start}); known != closures_.end())
    return known->second;
  // A way back to the same node reads nothing, and can only add conditions.
  if (std::ranges::count(open_closures_, node) > 0) return kNothing;
  if (open_closures_.size() == kMaxFormulaDepth) WorkBudget::fail();
  open_closures_.push_back(node);
  std::vector<Id> ways;
  std::set<std::int32_t> seen;
  for (std::vector<std::int32_t> open{node}; !open.empty();) {
    const std::int32_t at = open.back();
    open.pop_back();
    budget_.spend(1);
    if (!seen.insert(at).second) continue;
    const auto& [kind, operand, next] = nodes_[at];
    if (kind == NfaNode::Kind::read) {
      ways.push_back(intern({Kind::read, {at}}));
    } else if (kind == NfaNode::Kind::accept) {
      ways.push_back(operand);
    } else if (kind == NfaNode::Kind::fork || kind == NfaNode::Kind::at_start) {
      if (kind == NfaNode::Kind::fork || is_at_start)
        open.insert(open.end(), next.begin(), next.end());
    } else {
      const Id ahead = closure(operand, is_at_start);
      const Id condition = kind == NfaNode::Kind::lookahead ? ahead : all_but(ahead);
      ways.push_back(both(condition, closure(next[0], is_at_start)));
    }
  }
  open_closures_.pop_back();
  const Id set = combine(Kind::any_of, ways);
  if (open_closures_.empty()) {
    budget_.keep(64);
    closures_[{node, is_at_start}] = set;
  }
  return set;
}

StringSets::Id StringSets::intern(Formula formula) {
  const auto [entry, is_new] = ids_.try_emplace(std::move(formula), std::ssize(formulas_));
  if (!is_new) return entry->second;
  const auto& [kind, parts] = entry->first;
  budget_.keep(128 + 8 * parts.size());
  const auto holds = [this](Id part) -> bool { return holds_empty_string_[part]; };
  bool is_held = kind == Kind::anything || kind == Kind::empty_string;
  if (kind == Kind::any_of) is_held = std::ranges::any_of(parts, holds);
  if (kind == Kind::all_of) is_held = std::ranges::all_of(parts, holds);
  if (kind == Kind::negation) is_held = !holds(parts[0]);
  formulas_.push_back(&entry->first);
  holds_empty_string_.push_back(is_held);
  return entry->second;
}

StringSets::Id StringSets::combine(Kind kind, const std::vector<Id>& parts) {
  const Id neutral = kind == Kind::any_of ? kNothing : kAnything;
  const Id absorbing = kind == Kind::any_of ? kAnything : kNothing;
  std::vector<Id> flat;
  for (const Id part : parts) {
    if (part == absorbing) return absorbing;
    const Formula& formula = *formulas_[part];
    if (formula.kind == kind) {
      flat.insert(flat.end(), formula.parts.begin(), formula.parts.end());
    } else if (part != neutral) {
      flat.push_back(part);
    }
  }
  budget_.spend(1 + flat.size() / 2);
  std::ranges::sort(flat);
  flat.erase(std::unique(flat.begin(), flat.end()), flat.end());
  if (flat.size() <= 1) return flat.empty() ? neutral : flat[0];
  const bool is_at_end = kind == Kind::all_of && flat[0] == kEmptyString;
  const Id set = intern({kind, std::move(flat)});
  if (!is_at_end) return set;
  return holds_empty_string_[set] ? kEmptyString : kNothing;
}

StringSets::Id StringSets::all_but(Id set) {
  if (set == kNothing || set == kAnything) return set == kNothing ? kAnything : kNothing;
  const Formula& formula = *formulas_[set];
  return formula.kind == Kind::negation ? formula.parts[0] : intern({Kind::negation, {set}});
}

const StringSets::Derivatives& StringSets::derivatives(Id set) {
  if (const auto known = derivatives_.find(set); known != derivatives_.end()) return known->second;
  if (++derivative_depth_ > kMaxFormulaDepth) WorkBudget::fail();
  const auto& [kind, parts] = *formulas_[set];
  Derivatives found;
  const auto from = [&](char32_t code, Id next) {
    if (!found.empty() && found.back().first == code) found.pop_back();
    if (found.empty() || found.back().second != next) found.emplace_back(code, next);
  };
  from(0, set == kAnything ? kAnything : kNothing);
  if (kind == Kind::read) {
    const NfaNode& node = nodes_[parts[0]];
    const Id next = closure(node.next[0], false);
    for (const auto& [first, last] : *classes_[node.operand]) {
      from(first, next);
      if (last < kLastCharacter) from(last + 1, kNothing);
    }
  } else if (kind == Kind::negation) {
    for (const auto& [code, next] : derivatives(parts[0])) from(code, all_but(next));
  } else {
    // The operands' derivatives change at these characters: (character, operand, derivative).
    std::vector<std::tuple<char32_t, size_t, Id>> changes;
    for (size_t i = 0; i < parts.size(); ++i) {
      const Derivatives& own = derivatives(parts[i]);
      budget_.spend(own.size());
      for (const auto& [code, next] : own) changes.emplace_back(code, i, next);
    }
    std::ranges::sort(changes);
    std::vector<Id> operands(parts.size());
    for (size_t i = 0; i < changes.size(); ++i) {
      const auto [code, operand, next] = changes[i];
      operands[operand] = next;
      if (i + 1 < changes.size() && std::get<0>(changes[i + 1]) == code) continue;
      budget_.spend(operands.size() / 16);
      from(code, combine(kind, operands));
    }
  }
  --derivative_depth_;
  budget_.keep(96 + 16 * found.size());
  return derivatives_[set] = std::move(found);
}

StringSets::Id StringSets::derivative(Id set, char32_t code) {
  const Derivatives& all = derivatives(set);
  return std::prev(std::ranges::upper_bound(all, code, {}, &Derivatives::value_type::first))
      ->second;
}

bool StringSets::contains(Id set, std::string_view text) {
  while (!text.empty() && set != kNothing && set != kAnything) {
    budget_.spend(1);
    const utf8::Character character = utf8::first(text);
    text.remove_prefix(character.length);
    set = derivative(set, character.code);
  }
  return holds_empty_string_[set];
}

std::vector<StringSets::Id> StringSets::alternatives(Id set) {
  const auto& [kind, parts] = *formulas_[set];
  if (set == kNothing) return {};
  if (kind != Kind::any_of && kind != Kind::all_of) return {set};
  std::vector<Id> terms;
  if (kind == Kind::all_of) terms.push_back(kAnything);
  for (const Id part : parts) {
    const std::vector<Id> own = alternatives(part);
    if (kind == Kind::any_of) {
      terms.insert(terms.end(), own.begin(), own.end());
      continue;
    }
    for (const Id term : std::exchange(terms, {})) {
      for (const Id other : own) terms.push_back(both(term, other));
    }
  }
  budget_.spend(terms.size());
  std::erase(terms, kNothing);
  return terms;
}

const StringSets::Automaton& StringSets::automaton(Id set) {
  if (const auto known = automata_.find(set); known != automata_.end()) return known->second;
  Automaton states;
  std::vector<Id> sets{set};
  std::map<Id, std::int32_t> indices{{set, 0}};
  for (size_t at = 0; at < sets.size(); ++at) {
    const Derivatives& all = derivatives(sets[at]);
    std::map<Id, Characters> targets;
    for (size_t i = 0; i < all.size(); ++i) {
      const char32_t last = i + 1 < all.size() ? all[i + 1].first - 1 : kLastCharacter;
      for (const Id target : alternatives(all[i].second)) {
        Characters& characters = targets[target];
        if (!characters.empty() && characters.back().second + 1 == all[i].first) {
          characters.back().second = last;
        } else {
          characters.emplace_back(all[i].first, last);
        }
      }
    }
    State& state = states.emplace_back(State{holds_empty_string_[sets[at]]});
    budget_.keep(160);
    for (auto& [target, characters] : targets) {
      const auto [entry, is_new] = indices.try_emplace(target, std::ssize(sets));
      if (is_new) sets.push_back(target);
      budget_.keep(80 + 16 * characters.size());
      state.edges.emplace_back(std::move(characters), entry->second);
    }
  }
  trim_automaton(states);
  return automata_[set] = std::move(states);
}

}  // namespace kbit::grammar
