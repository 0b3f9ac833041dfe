#include "engine/grammar/string_rules.h"

#include <algorithm>
#include <vector>

namespace kbit::grammar {

Rule StringRules::character_rule(const Characters& characters, Escaping escaping) {
  const auto [entry, is_new] = characters_.try_emplace({characters, escaping});
  if (is_new) {
    const Rule rule = entry->second = g_.new_rule();
    add_character(g_, rule.start, rule.end(), characters, escaping);
  }
  return entry->second;
}

void StringRules::add_edge(Node from, Node to, const Characters& characters, Escaping escaping) {
  const bool is_few_bytes = characters.size() == 1 && characters[0].first >= '(' &&
                            characters[0].second < 0x7F &&
                            (characters[0].first > '\\' || characters[0].second < '\\');
  if (is_few_bytes) return add_character(g_, from, to, characters, escaping);
  g_.call(from, to, character_rule(characters, escaping));
}

Node StringRules::add(Node from, const Strings& strings, Escaping escaping,
                      std::string_view marker) {
  if (strings.length.is_empty()) return g_.new_node();
  if (strings.set != StringSets::kAnything)
    return add_automaton(from, strings, escaping, marker.substr(0, 1));
  if (!marker.empty()) return add_text_without_marker(from, strings.length, escaping, marker);
  return g_.repeat(from, character_rule({{0, kLastCharacter}}, escaping), strings.length);
}

Node StringRules::add_automaton(Node from, const Strings& strings, Escaping escaping,
                                std::string_view excluded) {
  constexpr std::int64_t kUsualProduct = 32'768;
  constexpr std::int64_t kLeastSlack = 256;
  constexpr std::int64_t kUncounted = -1;
  const StringSets::Automaton& states = sets_.automaton(strings.set);
  const Node end = g_.new_node();
  if (states.empty()) return end;
  Count length = strings.length;
  if (length.max < states[0].rest.max) {
    // A lower maximum keeps the product small.
    const std::int64_t shortest = std::max(length.min, states[0].rest.min);
    length.max =
        std::min(length.max, shortest + std::max(kLeastSlack, kUsualProduct / std::ssize(states)));
  }

  using Key = std::pair<std::int32_t, std::int64_t>;
  std::map<Key, Node> nodes;
  std::vector<std::pair<Key, Node>> open;
  const auto node_for = [&](std::int32_t state, std::int64_t count) -> Node {
    if (count != kUncounted) {
      const Count rest = states[state].rest;
      const Count allowed = rest & length.after(count);
      if (allowed.is_empty()) return -1;
      // Counting stops once every way to the end has an allowed length.
      if (allowed == rest) count = kUncounted;
    }
    const auto [entry, is_new] = nodes.try_emplace({state, count});
    if (is_new) open.emplace_back(entry->first, entry->second = g_.new_node());
    return entry->second;
  };
  if (const Node start = node_for(0, 0); start >= 0) g_.link(from, start);
  while (!open.empty()) {
    const auto [key, node] = open.back();
    const auto [state, count] = key;
    open.pop_back();
    if (states[state].accepts && (count == kUncounted || length.holds(count))) g_.link(node, end);
    for (const auto& [characters, target] : states[state].edges) {
      const Node next = node_for(target, count == kUncounted ? count : count + 1);
      if (next >= 0) add_edge(node, next, without(characters, excluded), escaping);
    }
  }
  return end;
}

/// Builds the product of two automata: one counts characters, and the other tracks how much of the
/// marker the text ends with. If that would be large, the marker's first two bytes stand for it.
Node StringRules::add_text_without_marker(Node from, Count length, Escaping escaping,
                                          std::string_view marker) {
  constexpr std::int64_t kMaxExactStates = 4096;
  constexpr std::int64_t kMaxCounted = 32'768;
  const std::int64_t last =
      length.is_limited() ? std::min(length.max, length.min + kMaxCounted) : length.min;
  const size_t tracked = last * std::ssize(marker) <= kMaxExactStates ? marker.size() : 2;
  const auto new_states = [&] {
    std::vector<Node> states(tracked);
    for (Node& state : states) state = g_.new_node();
    return states;
  };
  const Node end = g_.new_node();
  std::vector<Node> at = new_states();
  g_.link(from, at[0]);
  for (std::int64_t count = 0; count <= last; ++count) {
    const std::vector<Node> next = count < last ? new_states() : at;
    for (size_t matched = 0; matched < tracked; ++matched) {
      if (count >= length.min) g_.link(at[matched], end);
      if (length.is_limited() && count == last) continue;
      const char byte = marker[matched];
      const Characters others = without({{0, kLastCharacter}}, std::string{marker[0], byte});
      g_.call(at[matched], next[0], character_rule(others, escaping));
      g_.bytes(at[matched], next[1], marker[0], marker[0]);
      if (matched > 0 && matched + 1 < tracked)
        g_.bytes(at[matched], next[matched + 1], byte, byte);
    }
    at = next;
  }
  return end;
}

}  // namespace kbit::grammar
