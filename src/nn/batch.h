#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/recurrent.h"
#include "nn/adapter.h"
#include "ops/unshared.h"

namespace kbit {

/// The ragged batch of one forward pass: a chunk from each of several sequences, without padding.
/// Its tensors keep their addresses from pass to pass, so that a CUDA graph can be replayed.
struct Batch {
  /// [tokens, 1]
  Tensor ids;
  /// Its `sequences` are listed once for each KV group. DecoderCache::layout picks one group's.
  BatchLayout layout;
  /// [any, 1]: the rows whose hidden states are wanted.
  Tensor outputs;
  /// The `sequences` and `saves` of RecurrentState. They may be empty if no state is recurrent.
  Tensor state_sequences;
  Tensor state_saves;
  /// The adapters of the tokens, and those of the outputs. Empty means the base model.
  std::span<const AdapterSegment> adapters;
  std::span<const AdapterSegment> output_adapters;
  /// Empty unless sequences share a prefix. Then only these parts describe the sequences, and
  /// `layout` has no more than each token's position and length.
  std::vector<ops::UnsharedPart> unshared;
};

/// Names the slot that holds the recurrent state after a sequence's first `length` tokens.
struct StateSave {
  int length = 0;
  std::int32_t slot = kNoSlot;
};

class BatchBuilder {
 public:
  BatchBuilder(Backend& backend, int max_tokens, int max_sequences, int max_sequence_blocks,
               int kv_groups = 1);

  /// Adds `count` tokens of a sequence, from `position` on, and asks for the hidden states of the
  /// last `outputs` of them. There is a block table for each KV group. Freed entries are negative.
  void add(std::span<const TokenId> sequence, int position, int count,
           std::span<const std::vector<std::int32_t>> block_tables, int outputs);
  /// For a model with recurrent states, this must follow each `add`. The sequence starts from
  /// `slot`, which is kNoSlot at position 0, and saves the states after some of the added tokens.
  void add_state(std::int32_t slot, std::span<const StateSave> saves);
  /// Adds the first `count` tokens of a sequence, on the next unused blocks of a cache that was
  /// made by DecoderCache::for_whole_sequences. Its recurrent states start at 0 and are not saved.
  void add_whole(std::span<const TokenId> sequence, int count, int outputs = 0);
  /// As `add_whole`, for a sequence whose first `shared` tokens are those of the one that
  /// `add_whole` added last: see `shared_prefix_length`. They are computed once, and only the
  /// others count against `max_tokens`.
  void add_branch(std::span<const TokenId> sequence, int shared, int count);
  /// Asks for the hidden state of one more token of the sequence that was added last. It must not
  /// be one of a branch's shared tokens.
  void add_output(int position);
  /// Uploads the batch to the device, and empties the builder.
  Batch build();

 private:
  struct Column {
    Column(Backend& backend, std::int64_t rows, std::int64_t cols = 1);
    Tensor flush();

    Tensor device;
    std::vector<std::int32_t> host;
  };

  /// The rows of a whole sequence or a branch. Its first `shared` tokens are the rows from
  /// `prefix_row` on.
  struct Rows {
    int first_row;
    int count;
    int prefix_row;
    int shared;
  };

  void add_tokens(std::span<const TokenId> sequence, int position, int count);
  ops::UnsharedPart unshare(std::span<const Rows> sequences) const;
  std::vector<ops::UnsharedPart> unshared_parts() const;

  int kv_groups_;
  std::vector<Rows> whole_;
  Column ids_;
  Column positions_;
  Column sequences_;
  Column block_tables_;
  Column lengths_;
  Column outputs_;
  Column state_sequences_;
  Column state_saves_;
};

}  // namespace kbit
