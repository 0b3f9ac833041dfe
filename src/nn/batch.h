#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "nn/adapter.h"
#include "nn/spec.h"

namespace kbit {

struct CacheFormat {
  CacheFormat(Compute arithmetic, bool in_int8 = false) : compute(arithmetic), is_int8(in_int8) {}

  /// Decides the precision, unless that is int8.
  Compute compute;
  bool is_int8;
};

/// What each layer remembers of earlier tokens. A block id means the same tokens in every layer.
class DecoderCache {
 public:
  /// `pass` is for batches of whole sequences: layers then take turns in the same memory.
  enum class Lasts { sequence, pass };

  DecoderCache(Backend& backend, const DecoderSpec& spec, CacheFormat format, int blocks,
               Lasts lasts = Lasts::sequence);
  /// The size of one block, over all layers.
  static std::uint64_t kv_block_bytes(const Backend& backend, const DecoderSpec& spec,
                                      CacheFormat format);
  /// The size of one KV block in a cache whose layers reuse the same memory.
  static std::uint64_t whole_sequence_block_bytes(const Backend& backend, const DecoderSpec& spec,
                                                  Compute compute);

  KvCache& layer(int index) { return *layers_[index]; }
  CacheFormat format() const { return format_; }
  int blocks() const { return blocks_; }

 private:
  CacheFormat format_;
  int blocks_;
  std::vector<std::shared_ptr<KvCache>> layers_;
};

/// The tokens of one forward pass: runs from several sequences, without padding. Its tensors keep
/// their addresses from pass to pass.
struct Batch {
  /// [tokens, 1]
  Tensor ids;
  BatchLayout layout;
  /// [any, 1]: the rows whose hidden states are wanted.
  Tensor outputs;
  /// The adapters of the tokens, and those of the outputs. Without any, the decoder's own applies.
  std::span<const AdapterSegment> adapters;
  std::span<const AdapterSegment> output_adapters;
};

class BatchBuilder {
 public:
  BatchBuilder(Backend& backend, int max_tokens, int max_sequences, int max_sequence_blocks);

  /// Adds `count` tokens of a sequence on `blocks`, from `position` on, and asks for the hidden
  /// states of the last `outputs` of them.
  void add(std::span<const TokenId> sequence, int position, int count,
           std::span<const std::int32_t> blocks, int outputs);
  /// Asks for the hidden state of one more token of the sequence that was added last.
  void add_output(int position);
  /// Sends what was added to the device, and starts afresh.
  Batch build();

 private:
  struct Column {
    Column(Backend& backend, std::int64_t rows, std::int64_t cols = 1);
    Tensor flush();

    Tensor device;
    std::vector<std::int32_t> host;
  };

  Column ids_;
  Column positions_;
  Column sequences_;
  Column block_tables_;
  Column lengths_;
  Column outputs_;
};

}  // namespace kbit
