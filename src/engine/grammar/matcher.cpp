#include "engine/grammar/matcher.h"

#include <algorithm>
#include <functional>
#include <unordered_set>

#include "base/arithmetic.h"

namespace kbit::grammar {
namespace {

/// Stands among the places of a text that is whole.
constexpr std::uint64_t kWhole = ~std::uint64_t{0};

constexpr std::uint64_t place_at(Node node, std::uint64_t stack) {
  return stack << 32 | static_cast<std::uint64_t>(node);
}

constexpr Node node_of(std::uint64_t place) {
  return static_cast<Node>(place & 0xFFFFFFFF);
}

}  // namespace

Matcher::Matcher(const Grammar& grammar, Rule rule)
    : grammar_(grammar), current_(state_of(settled({place_at(rule.start, 0)}))) {}

Matcher::Places Matcher::settled(Places open) {
  // Branches that overlap can double the places at every level of nesting. Any one of them leads to
  // a valid text, so the rest may be dropped.
  constexpr size_t kMostPlaces = 1024;
  Places places;
  std::unordered_set<Place> seen;
  while (!open.empty() && places.size() < kMostPlaces) {
    const Place place = open.back();
    open.pop_back();
    if (!seen.insert(place).second) continue;
    const Node node = node_of(place);
    const std::uint64_t stack = place >> 32;
    if (grammar_.is_end(node))
      stack == 0 ? places.push_back(kWhole) : open.push_back(returns_[stack]);
    bool reads = false;
    for (const Edge& edge : grammar_.edges(node)) {
      const Place next = place_at(edge.to, stack);
      reads = reads || edge.kind == Edge::Kind::byte;
      if (edge.kind == Edge::Kind::empty) open.push_back(next);
      if (edge.kind != Edge::Kind::call) continue;
      const auto [deeper, is_new] = stacks_.try_emplace(next, returns_.size());
      if (is_new) returns_.push_back(next);
      open.push_back(place_at(edge.callee, deeper->second));
    }
    if (reads) places.push_back(place);
  }
  std::ranges::sort(places);
  return places;
}

Matcher::StateId Matcher::state_of(Places places) {
  const auto [entry, is_new] = ids_.try_emplace(std::move(places), std::ssize(states_));
  if (is_new) {
    const Places& stored = entry->first;
    states_.push_back({&stored, !stored.empty() && stored.back() == kWhole, {}});
    states_.back().next.fill(kUnknown);
    stored_places_ += stored.size();
  }
  return entry->second;
}

Matcher::StateId Matcher::find_step(StateId state, std::uint8_t byte) {
  // The bytes from `least` to `most` take the same edges.
  int least = 0;
  int most = 255;
  Places open;
  for (const Place place : *states_[state].places) {
    if (place == kWhole) continue;
    for (const Edge& edge : grammar_.edges(node_of(place))) {
      if (edge.kind != Edge::Kind::byte) continue;
      const bool is_below = edge.most < byte;
      const bool is_above = edge.least > byte;
      if (!is_above) least = std::max<int>(least, is_below ? edge.most + 1 : edge.least);
      if (!is_below) most = std::min<int>(most, is_above ? edge.least - 1 : edge.most);
      if (!is_below && !is_above) open.push_back(place_at(edge.to, place >> 32));
    }
  }
  const auto is_decisive = [&](Place place) { return grammar_.is_decisive(node_of(place)); };
  if (std::ranges::any_of(open, is_decisive)) std::erase_if(open, std::not_fn(is_decisive));
  const StateId next = open.empty() ? kDead : state_of(settled(std::move(open)));
  std::fill_n(states_[state].next.begin() + least, most + 1 - least, next);
  return next;
}

Matcher::StateId Matcher::walk(std::string_view bytes) {
  forget_if_large();
  StateId state = current_;
  for (size_t i = 0; i < bytes.size() && state != kDead; ++i) state = step(state, bytes[i]);
  return state;
}

bool Matcher::advance(std::string_view bytes) {
  const StateId state = walk(bytes);
  if (state != kDead) current_ = state;
  return state != kDead;
}

bool Matcher::would_end_with(std::string_view bytes) {
  const StateId state = walk(bytes);
  return state != kDead && states_[state].may_end;
}

void Matcher::forget_if_large() {
  if (states_.size() < 4096 && stored_places_ < (1 << 19)) return;
  Places places = *states_[current_].places;
  ids_.clear();
  states_.clear();
  masks_.clear();
  stored_places_ = 0;
  current_ = state_of(std::move(places));
}

std::span<const std::uint64_t> Matcher::allowed_tokens(const TokenTrie& trie) {
  constexpr size_t kMostMasks = 64;
  if (const auto known = masks_.find(current_); known != masks_.end()) return known->second;
  if (masks_.size() == kMostMasks) masks_.clear();

  std::vector<std::uint64_t>& mask = masks_[current_];
  mask.resize(divide_up(trie.size(), 64));
  std::vector<StateId> path(trie.longest() + 1, current_);
  const std::vector<TokenTrie::Entry>& entries = trie.entries();
  for (size_t i = 0; i < entries.size();) {
    const TokenTrie::Entry& entry = entries[i];
    const StateId next = path[entry.depth + 1] = step(path[entry.depth], entry.byte);
    if (next != kDead && entry.token >= 0)
      mask[entry.token / 64] |= std::uint64_t{1} << entry.token % 64;
    i = next != kDead ? i + 1 : entry.after;
  }
  return mask;
}

}  // namespace kbit::grammar
