#include "engine/grammar/matcher.h"

#include <algorithm>
#include <functional>
#include <unordered_set>
#include <utility>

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
    : grammar_(grammar),
      memory_(grammar.memory().sibling()),
      current_(state_of(settled({place_at(rule.start, 0)}))) {}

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
  StateId state = current_;
  for (size_t i = 0; i < bytes.size() && state != kDead; ++i) state = step({&state, 1}, bytes[i]);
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

size_t Matcher::cache_bytes() const {
  const size_t mask_words = masks_.empty() ? 0 : masks_.size() * masks_.begin()->second.size();
  // Vectors double, and each entry of a map is a block of its own.
  return states_.size() * (2 * sizeof(State) + 96) + returns_.size() * 64 +
         (2 * stored_places_ + mask_words) * sizeof(std::uint64_t);
}

bool Matcher::is_cache_full() {
  constexpr size_t kMostCacheBytes = 16 << 20;
  const size_t bytes = cache_bytes();
  if (bytes <= cache_limit_) return false;
  if (bytes > kMostCacheBytes || !memory_.try_cover_if_plentiful(2 * bytes)) return true;
  cache_limit_ = std::min(2 * bytes, kMostCacheBytes);
  return false;
}

void Matcher::forget_all_but(std::span<StateId> kept) {
  std::vector<Places> sets;
  sets.reserve(kept.size() + 1);
  for (const StateId state : kept) sets.push_back(*states_[state].places);
  sets.push_back(*states_[current_].places);

  // A stack comes after the one that it returns to. First mark those in use, then number them anew.
  const Places old_returns = std::exchange(returns_, {0});
  std::vector<std::uint64_t> renumbered(old_returns.size());
  for (const Places& places : sets) {
    for (const Place place : places) {
      if (place != kWhole) renumbered[place >> 32] = 1;
    }
  }
  for (size_t stack = old_returns.size() - 1; stack > 0; --stack)
    renumbered[old_returns[stack] >> 32] |= renumbered[stack];
  renumbered[0] = 0;
  const auto moved = [&](Place place) {
    return place == kWhole ? place : place_at(node_of(place), renumbered[place >> 32]);
  };
  stacks_.clear();
  for (size_t stack = 1; stack < old_returns.size(); ++stack) {
    if (renumbered[stack] == 0) continue;
    const Place next = moved(old_returns[stack]);
    renumbered[stack] = stacks_[next] = returns_.size();
    returns_.push_back(next);
  }

  ids_.clear();
  states_.clear();
  masks_.clear();
  stored_places_ = 0;
  for (size_t i = 0; i < sets.size(); ++i) {
    std::ranges::transform(sets[i], sets[i].begin(), moved);
    (i < kept.size() ? kept[i] : current_) = state_of(std::move(sets[i]));
  }
  // Otherwise it would forget again at the next byte.
  cache_limit_ = std::max(cache_limit_, 2 * cache_bytes());
}

std::span<const std::uint64_t> Matcher::allowed_tokens(const TokenTrie& trie) {
  constexpr size_t kMostMasks = 64;
  if (const auto known = masks_.find(current_); known != masks_.end()) return known->second;
  if (masks_.size() == kMostMasks || is_cache_full()) masks_.clear();

  std::vector<std::uint64_t> mask(divide_up(trie.size(), 64));
  std::vector<StateId> path(trie.longest() + 1, current_);
  const std::vector<TokenTrie::Entry>& entries = trie.entries();
  for (size_t i = 0; i < entries.size();) {
    const TokenTrie::Entry& entry = entries[i];
    const StateId next = step(std::span(path).first(entry.depth + 1), entry.byte);
    path[entry.depth + 1] = next;
    if (next != kDead && entry.token >= 0)
      mask[entry.token / 64] |= std::uint64_t{1} << entry.token % 64;
    i = next != kDead ? i + 1 : entry.after;
  }
  return masks_[current_] = std::move(mask);
}

}  // namespace kbit::grammar
