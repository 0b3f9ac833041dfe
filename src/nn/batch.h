#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "nn/adapter.h"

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
  /// The adapters of the tokens, and those of the outputs. Empty means the base model.
  std::span<const AdapterSegment> adapters;
  std::span<const AdapterSegment> output_adapters;
};

class BatchBuilder {
 public:
  BatchBuilder(Backend& backend, int max_tokens, int max_sequences, int max_sequence_blocks,
               int kv_groups = 1);

  /// Adds `count` tokens of a sequence, from `position` on, and asks for the hidden states of the
  /// last `outputs` of them. There is a block table for each KV group. Freed entries are negative.
  void add(std::span<const TokenId> sequence, int position, int count,
           std::span<const std::vector<std::int32_t>> block_tables, int outputs);
  /// Adds the first `count` tokens of a sequence likewise, on the next unused blocks of a cache
  /// that was made by DecoderCache::for_whole_sequences.
  void add_whole(std::span<const TokenId> sequence, int count, int outputs = 0);
  /// Asks for the hidden state of one more token of the sequence that was added last.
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

  int kv_groups_;
  Column ids_;
  Column positions_;
  Column sequences_;
  Column block_tables_;
  Column lengths_;
  Column outputs_;
};

}  // namespace kbit
