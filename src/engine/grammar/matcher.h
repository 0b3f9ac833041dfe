#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/grammar/grammar.h"
#include "engine/grammar/token_trie.h"

namespace kbit::grammar {

/// Follows one text through a grammar, which must outlive it. Every set of configs in the grammar
/// that it meets becomes a state with a table, so that a byte seen before costs one look-up.
class Matcher {
 public:
  /// Its tables and masks take this much unasked. For more, it asks the grammar's memory.
  static constexpr size_t kMinCacheBytes = 128 << 10;

  explicit Matcher(const Grammar& grammar, Rule rule = Grammar::root());

  /// False, with nothing changed, if the text cannot go on with these bytes.
  bool advance(std::string_view bytes);
  bool would_end_with(std::string_view bytes);
  bool may_end() const { return states_[current_].may_end; }
  bool must_end() const { return states_[current_].configs->size() == (may_end() ? 1 : 0); }
  /// Bit `id % 64` of word `id / 64` is set for the tokens that may come next. Valid until the next
  /// call, which must pass the same `trie`.
  std::span<const std::uint64_t> allowed_tokens(const TokenTrie& trie);

 private:
  /// A node in the low half, and in the high half the calls that are open there.
  using Config = std::uint64_t;
  using Configs = std::vector<Config>;
  using StateId = std::int32_t;
  static constexpr StateId kDead = -1;
  static constexpr StateId kUnknown = -2;

  struct State {
    const Configs* configs;
    bool may_end;
    std::array<StateId, 256> next;
  };

  /// From the last state of `path`, all of which may get new ids.
  StateId step(std::span<StateId> path, std::uint8_t byte) {
    const StateId known = states_[path.back()].next[byte];
    if (known != kUnknown) return known;
    if (is_cache_full()) evict_all_except(path);
    return compute_transition(path.back(), byte);
  }
  StateId walk(std::string_view bytes);
  StateId compute_transition(StateId state, std::uint8_t byte);
  /// The configs that wait for a byte or have ended the text, among all that `open` leads to.
  Configs epsilon_closure(Configs open);
  StateId state_of(Configs configs);
  size_t cache_bytes() const;
  /// Raises the limit first, if it can.
  bool is_cache_full();
  /// Also keeps the current state.
  void evict_all_except(std::span<StateId> kept);

  const Grammar& grammar_;
  Reservation memory_;
  size_t cache_limit_ = kMinCacheBytes;
  /// For each stack of calls, the config that its last one returns to. The first is the empty
  /// stack.
  Configs returns_{0};
  std::unordered_map<Config, std::uint64_t> stacks_;
  std::map<Configs, StateId> ids_;
  std::vector<State> states_;
  size_t stored_configs_ = 0;
  std::unordered_map<StateId, std::vector<std::uint64_t>> masks_;
  StateId current_;
};

}  // namespace kbit::grammar
