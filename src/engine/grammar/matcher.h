#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/grammar/distinct_items.h"
#include "engine/grammar/grammar.h"
#include "engine/grammar/token_trie.h"

namespace kbit::grammar {

/// Matches one text against a grammar, which must outlive the matcher. It builds a lazy DFA: each
/// set of configurations that it meets becomes a state with a transition table, so a transition
/// that was seen before costs one lookup.
class Matcher {
 public:
  /// The cache of states and masks may always take this much. More is charged to the grammar's
  /// memory.
  static constexpr size_t kMinCacheBytes = 128 << 10;

  explicit Matcher(const Grammar& grammar, Rule rule = Grammar::root());

  /// Consumes `bytes`. False, with nothing changed, if the grammar does not allow them.
  bool advance(std::string_view bytes);
  bool would_end_with(std::string_view bytes);
  bool may_end() const { return states_[current_].may_end; }
  bool must_end() const { return states_[current_].configs->size() == (may_end() ? 1 : 0); }
  /// The token mask: bit `id % 64` of word `id / 64` is set if the token may come next. It is valid
  /// until the next call, which must pass the same `trie`. With `ahead`, it is the mask after those
  /// bytes, which are not consumed, and it is empty if the grammar does not allow them.
  std::span<const std::uint64_t> allowed_tokens(const TokenTrie& trie, std::string_view ahead = {});
  /// A measure of the time that the matcher has taken, in table look-ups.
  std::int64_t work() const { return work_; }

 private:
  /// A configuration of the pushdown automaton: a node in the low half, and the id of its call
  /// stack in the high half.
  using Config = std::uint64_t;
  using Configs = std::vector<Config>;
  using StateId = std::int32_t;
  using Position = DistinctItems::Position;
  static constexpr StateId kDead = -1;
  static constexpr StateId kUnknown = -2;

  struct State {
    const Configs* configs;
    bool may_end;
    /// The marks of the byte that led here, if the grammar has distinct items.
    Marks marks;
    std::array<StateId, 256> next;
  };

  /// The transition from the last state of `path`. Eviction may renumber all states in `path`.
  StateId step(std::span<StateId> path, std::uint8_t byte) {
    const StateId known = states_[path.back()].next[byte];
    if (known != kUnknown) return known;
    if (is_cache_full()) evict_all_except(path);
    return compute_transition(path.back(), byte);
  }
  /// Takes the step in `items_` for a `byte` that led to the last state of `path`. Returns false if
  /// an item then repeats an earlier one, or can no longer avoid it.
  bool follow_items(std::span<StateId> path, std::uint8_t byte, Position& position) {
    const Marks found = states_[path.back()].marks;
    if (!position.is_inside() && (found & marks::kStartsItem) == 0) return true;
    return items_.step(position, byte, found) &&
           (!position.may_repeat || can_avoid_repeating(path, position));
  }
  /// Searches, depth first, for a continuation that differs from all earlier items.
  bool can_avoid_repeating(std::span<StateId> path, Position position);
  /// Returns the state after `bytes`, and moves `position` past them.
  StateId walk(std::string_view bytes, Position& position);
  StateId compute_transition(StateId state, std::uint8_t byte);
  /// The configurations reachable from `open` without input that read a byte or accept the text.
  Configs epsilon_closure(Configs open);
  /// A hash of the node and of all the calls on the stack.
  std::uint64_t hash_of(Config config) const;
  void push_stack(Config return_to);
  StateId state_of(Configs configs, Marks found);
  size_t cache_bytes() const;
  /// Raises the cache limit first, if the memory allows.
  bool is_cache_full();
  /// Empties the cache of states, except for `kept` and the current state.
  void evict_all_except(std::span<StateId> kept);

  const Grammar& grammar_;
  Reservation memory_;
  size_t cache_limit_ = kMinCacheBytes;
  /// For each call stack, the configuration that its top call returns to. Stack 0 is empty.
  Configs returns_{0};
  std::vector<std::uint64_t> stack_hashes_{0};
  std::unordered_map<Config, std::uint64_t> stacks_;
  std::map<std::pair<Configs, Marks>, StateId> ids_;
  std::vector<State> states_;
  size_t stored_configs_ = 0;
  std::unordered_map<StateId, std::vector<std::uint64_t>> masks_;
  /// The last mask within distinct items. It depends on more than the state, so it is not cached.
  std::vector<std::uint64_t> uncached_mask_;
  std::int64_t work_ = 0;
  StateId current_;
  DistinctItems items_;
  Position position_;
};

}  // namespace kbit::grammar
