// What a layer remembers of a sequence's earlier tokens.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "backend/attention.h"

namespace kbit {

/// Keys and values for each token, in the blocks of the KV cache.
struct PagedKv {
  AttentionShape shape;
  /// The sliding window: a query sees this many keys, its own included. 0 is full attention.
  int window = 0;
  /// The shape that the block attends in when a batch holds whole sequences, if it is another.
  std::optional<AttentionShape> whole_sequence_shape;

  AttentionShape shape_for(bool whole_sequences) const {
    return whole_sequences ? whole_sequence_shape.value_or(shape) : shape;
  }
};

/// The keys and values of an earlier layer, which this one reads. It stores nothing itself.
struct SharedKv {
  /// The index in DecoderSpec::states of that layer's PagedKv. The reader's window may not be
  /// longer than the source's.
  int source = 0;
};

/// A state of fixed size for each sequence, such as an SSM's, which every token overwrites.
struct Recurrent {
  std::int64_t floats = 0;
};

/// `std::monostate` stands for a layer that remembers nothing.
using StateSpec = std::variant<std::monostate, PagedKv, SharedKv, Recurrent>;

/// Sorts a decoder's states into KV groups. The layers of a group need the same tokens, so they
/// share one block pool, and each sequence has one block table for them.
struct StateGroups {
  explicit StateGroups(std::span<const StateSpec> states);

  int size() const { return static_cast<int>(lookbacks.size()); }

  /// For each group, how many KV blocks before a token's own its window can reach. Under full
  /// attention that is more than any sequence has.
  std::vector<int> lookbacks;
  /// For each state, its group, or -1 if it reads no KV cache.
  std::vector<int> group_of;
  /// A slot holds all of a sequence's recurrent states, each at its own offset. It has 0 floats if
  /// there are none.
  std::int64_t slot_floats = 0;
  std::vector<std::int64_t> offsets;
};

/// The capacity of a decoder's cache.
struct CacheSize {
  CacheSize() = default;
  CacheSize(std::vector<int> blocks, int slots = 0)
      : kv_blocks(std::move(blocks)), state_slots(slots) {}

  /// The size of each KV group's block pool.
  std::vector<int> kv_blocks;
  /// The slots for recurrent states, if the model has any. Each running sequence needs one, and the
  /// others hold snapshots.
  int state_slots = 0;

  bool operator==(const CacheSize&) const = default;
};

/// The most KV blocks of a group that a sequence of `length` tokens holds at once, if each forward
/// pass adds at most `chunk` tokens to it.
int peak_kv_blocks(int lookback, int length, int chunk);

/// Under a sliding window, the prefix cache keeps the KV blocks that let another prompt branch off
/// within this many tokens of a prompt's end.
inline constexpr int kPromptTailTokens = 1024;

}  // namespace kbit
