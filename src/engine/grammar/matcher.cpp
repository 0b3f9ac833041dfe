#include "engine/grammar/matcher.h"

#include <algorithm>
#include <functional>
#include <unordered_set>
#include <utility>

#include "base/arithmetic.h"
#include "base/random.h"

namespace kbit::grammar {
namespace {

/// This configuration means that the text so far is a complete match.
constexpr std::uint64_t kAccept = ~std::uint64_t{0};

constexpr std::uint64_t config_at(Node node, std::uint64_t stack) {
  return stack << 32 | static_cast<std::uint64_t>(node);
}

constexpr Node node_of(std::uint64_t config) {
  return static_cast<Node>(config & 0xFFFFFFFF);
}

}  // namespace

Matcher::Matcher(const Grammar& grammar, Rule rule)
    : grammar_(grammar),
      memory_(grammar.memory().sibling()),
      current_(state_of(epsilon_closure({config_at(rule.start, 0)}), 0)) {}

Matcher::Configs Matcher::epsilon_closure(Configs open) {
  // Overlapping branches can double the configurations at every level of nesting. Any one of them
  // leads to a valid text, so the rest may be dropped.
  constexpr size_t kMaxConfigs = 1024;
  Configs configs;
  std::unordered_set<Config> seen;
  while (!open.empty() && configs.size() < kMaxConfigs) {
    const Config config = open.back();
    open.pop_back();
    if (!seen.insert(config).second) continue;
    const Node node = node_of(config);
    const std::uint64_t stack = config >> 32;
    if (grammar_.is_end(node))
      stack == 0 ? configs.push_back(kAccept) : open.push_back(returns_[stack]);
    bool reads = false;
    for (const Edge& edge : grammar_.edges(node)) {
      const Config next = config_at(edge.to, stack);
      reads = reads || edge.kind == Edge::Kind::byte;
      if (edge.kind == Edge::Kind::epsilon) open.push_back(next);
      if (edge.kind != Edge::Kind::call) continue;
      const auto [deeper, is_new] = stacks_.try_emplace(next, returns_.size());
      if (is_new) push_stack(next);
      open.push_back(config_at(edge.callee, deeper->second));
    }
    if (reads) configs.push_back(config);
  }
  // The order decides what later closures drop. The ids of stacks depend on which texts were tried
  // before, such as a drafter's, so the stacks are ordered by their contents.
  std::ranges::sort(configs, {}, [&](Config config) {
    return std::pair(config == kAccept ? kAccept : hash_of(config) >> 1, config);
  });
  return configs;
}

std::uint64_t Matcher::hash_of(Config config) const {
  return mix_bits(stack_hashes_[config >> 32] + node_of(config) + 1);
}

void Matcher::push_stack(Config return_to) {
  stack_hashes_.push_back(hash_of(return_to));
  returns_.push_back(return_to);
}

Matcher::StateId Matcher::state_of(Configs configs, Marks found) {
  const auto [entry, is_new] = ids_.try_emplace({std::move(configs), found}, std::ssize(states_));
  if (is_new) {
    const Configs& stored = entry->first.first;
    states_.push_back({&stored, !stored.empty() && stored.back() == kAccept, found, {}});
    states_.back().next.fill(kUnknown);
    stored_configs_ += stored.size();
  }
  return entry->second;
}

Matcher::StateId Matcher::compute_transition(StateId state, std::uint8_t byte) {
  // The bytes from `min_byte` to `max_byte` take the same edges.
  int min_byte = 0;
  int max_byte = 255;
  constexpr std::int64_t kWorkPerConfig = 16;
  work_ += kWorkPerConfig * std::ssize(*states_[state].configs);
  Configs open;
  for (const Config config : *states_[state].configs) {
    if (config == kAccept) continue;
    for (const Edge& edge : grammar_.edges(node_of(config))) {
      if (edge.kind != Edge::Kind::byte) continue;
      const bool is_below = edge.max_byte < byte;
      const bool is_above = edge.min_byte > byte;
      if (!is_above)
        min_byte = std::max<int>(min_byte, is_below ? edge.max_byte + 1 : edge.min_byte);
      if (!is_below)
        max_byte = std::min<int>(max_byte, is_above ? edge.min_byte - 1 : edge.max_byte);
      if (!is_below && !is_above) open.push_back(config_at(edge.to, config >> 32));
    }
  }
  const auto is_cut = [&](Config config) { return grammar_.is_cut(node_of(config)); };
  if (std::ranges::any_of(open, is_cut)) std::erase_if(open, std::not_fn(is_cut));
  Marks found = 0;
  if (grammar_.has_distinct_items()) {
    for (const Config config : open) found |= grammar_.marks_of(node_of(config));
  }
  const StateId next = open.empty() ? kDead : state_of(epsilon_closure(std::move(open)), found);
  std::fill_n(states_[state].next.begin() + min_byte, max_byte + 1 - min_byte, next);
  return next;
}

bool Matcher::can_avoid_repeating(std::span<StateId> path, Position position) {
  // The search gives up, and forbids the text, after this many bytes of earlier items.
  int bytes_left = 8192;
  struct Branch {
    Position position;
    int next_byte = 0;
  };
  std::vector<StateId> states(path.begin(), path.end());
  std::vector<Branch> branches{{position}};
  bool is_found = false;
  while (!is_found && !branches.empty() && bytes_left > 0) {
    if (branches.back().next_byte == 256) {
      branches.pop_back();
      if (!branches.empty()) states.pop_back();
      continue;
    }
    const auto byte = static_cast<std::uint8_t>(branches.back().next_byte++);
    ++work_;
    const StateId next = step(states, byte);
    if (next == kDead || (states_[next].marks & marks::kBlank) != 0) continue;
    Position after = branches.back().position;
    if (!items_.step(after, byte, states_[next].marks)) continue;
    is_found = !after.may_repeat;
    --bytes_left;
    states.push_back(next);
    branches.push_back({after});
  }
  // Eviction may have renumbered the states.
  std::copy_n(states.begin(), path.size(), path.begin());
  return is_found;
}

Matcher::StateId Matcher::walk(std::string_view bytes, Position& position) {
  StateId state = current_;
  for (const std::uint8_t byte : bytes) {
    state = step({&state, 1}, byte);
    if (state == kDead || !follow_items({&state, 1}, byte, position)) return kDead;
  }
  return state;
}

bool Matcher::advance(std::string_view bytes) {
  Position position = position_;
  const StateId state = walk(bytes, position);
  if (state == kDead) return false;
  current_ = state;
  position_ = position;
  return true;
}

bool Matcher::would_end_with(std::string_view bytes) {
  Position position = position_;
  const StateId state = walk(bytes, position);
  return state != kDead && states_[state].may_end;
}

size_t Matcher::cache_bytes() const {
  const size_t mask_words = masks_.empty() ? 0 : masks_.size() * masks_.begin()->second.size();
  // Vectors grow by doubling, and each entry of a map is an allocation of its own.
  return states_.size() * (2 * sizeof(State) + 96) + returns_.size() * 80 +
         (2 * stored_configs_ + mask_words) * sizeof(std::uint64_t);
}

bool Matcher::is_cache_full() {
  constexpr size_t kMaxCacheBytes = 16 << 20;
  const size_t bytes = cache_bytes();
  if (bytes <= cache_limit_) return false;
  if (bytes > kMaxCacheBytes || !memory_.try_cover_if_plentiful(2 * bytes)) return true;
  cache_limit_ = std::min(2 * bytes, kMaxCacheBytes);
  return false;
}

void Matcher::evict_all_except(std::span<StateId> kept) {
  std::vector<Configs> sets;
  std::vector<Marks> kept_marks;
  sets.reserve(kept.size() + 1);
  for (size_t i = 0; i <= kept.size(); ++i) {
    const State& state = states_[i < kept.size() ? kept[i] : current_];
    sets.push_back(*state.configs);
    kept_marks.push_back(state.marks);
  }

  // Garbage-collect the call stacks: mark those in use, then renumber them. A stack has a higher id
  // than the one that it returns to.
  const Configs old_returns = std::exchange(returns_, {0});
  std::vector<std::uint64_t> renumbered(old_returns.size());
  for (const Configs& configs : sets) {
    for (const Config config : configs) {
      if (config != kAccept) renumbered[config >> 32] = 1;
    }
  }
  for (size_t stack = old_returns.size() - 1; stack > 0; --stack)
    renumbered[old_returns[stack] >> 32] |= renumbered[stack];
  renumbered[0] = 0;
  const auto moved = [&](Config config) {
    return config == kAccept ? config : config_at(node_of(config), renumbered[config >> 32]);
  };
  stacks_.clear();
  stack_hashes_.resize(1);
  for (size_t stack = 1; stack < old_returns.size(); ++stack) {
    if (renumbered[stack] == 0) continue;
    const Config next = moved(old_returns[stack]);
    renumbered[stack] = stacks_[next] = returns_.size();
    push_stack(next);
  }

  ids_.clear();
  states_.clear();
  masks_.clear();
  stored_configs_ = 0;
  for (size_t i = 0; i < sets.size(); ++i) {
    std::ranges::transform(sets[i], sets[i].begin(), moved);
    (i < kept.size() ? kept[i] : current_) = state_of(std::move(sets[i]), kept_marks[i]);
  }
  // Without a higher limit, the next byte would evict again.
  cache_limit_ = std::max(cache_limit_, 2 * cache_bytes());
}

std::span<const std::uint64_t> Matcher::allowed_tokens(const TokenTrie& trie,
                                                       std::string_view ahead) {
  constexpr size_t kMaxMasks = 64;
  Position position = position_;
  const StateId start = walk(ahead, position);
  if (start == kDead) return {};
  const bool is_cacheable = !position.is_inside();
  if (const auto known = masks_.find(start); is_cacheable && known != masks_.end())
    return known->second;
  if (masks_.size() == kMaxMasks || is_cache_full()) masks_.clear();

  std::vector<std::uint64_t> mask(divide_up(trie.size(), 64));
  std::vector<StateId> path(trie.longest() + 1, start);
  const bool has_items = grammar_.has_distinct_items();
  std::vector<Position> positions(has_items ? path.size() : 0, position);
  const std::vector<TokenTrie::Entry>& entries = trie.entries();
  for (size_t i = 0; i < entries.size();) {
    const TokenTrie::Entry& entry = entries[i];
    StateId next = step(std::span(path).first(entry.depth + 1), entry.byte);
    path[entry.depth + 1] = next;
    if (has_items && next != kDead) {
      Position& after = positions[entry.depth + 1] = positions[entry.depth];
      if (!follow_items(std::span(path).first(entry.depth + 2), entry.byte, after)) next = kDead;
    }
    if (next != kDead && entry.token >= 0)
      mask[entry.token / 64] |= std::uint64_t{1} << entry.token % 64;
    i = next != kDead ? i + 1 : entry.after;
  }
  // Eviction may have renumbered the start.
  return (is_cacheable ? masks_[path[0]] : uncached_mask_) = std::move(mask);
}

}  // namespace kbit::grammar
