#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/backend.h"
#include "nn/batch.h"
#include "nn/spec.h"
#include "nn/state.h"

namespace kbit {

struct CacheFormat {
  CacheFormat(Compute arithmetic, bool in_int8 = false) : compute(arithmetic), is_int8(in_int8) {}

  /// Decides the precision of the keys and values, unless they are int8.
  Compute compute;
  bool is_int8;

  DType dtype() const { return is_int8 ? DType::int8 : cache_type(compute); }
  bool operator==(const CacheFormat&) const = default;
};

/// The storage of a decoder's KV cache. A block id means the same tokens in every layer of a KV
/// group (see StateGroups). The engine's CacheManager decides which sequence has which block.
class DecoderCache {
 public:
  /// `blocks` is the size of each group's pool. Throws an Error if a state is recurrent.
  DecoderCache(Backend& backend, const DecoderSpec& spec, CacheFormat format,
               std::vector<int> blocks);
  /// A cache for batches of whole sequences, as in training. Nothing is read after its forward
  /// pass, so all layers are one group and reuse the same memory.
  static DecoderCache for_whole_sequences(Backend& backend, const DecoderSpec& spec,
                                          CacheFormat format, int blocks);
  /// For each group, the bytes of one KV block over all its layers.
  static std::vector<std::uint64_t> block_bytes(const Backend& backend, const DecoderSpec& spec,
                                                CacheFormat format);
  /// The bytes of one KV block in a cache for whole sequences.
  static std::uint64_t whole_sequence_block_bytes(const Backend& backend, const DecoderSpec& spec,
                                                  Compute compute);

  /// The storage for entry `state` of DecoderSpec::states().
  KvCache& layer(int state) { return *layers_[state]; }
  /// The batch's layout with the block tables of that state's group.
  BatchLayout layout(int state, const Batch& batch) const;

  CacheFormat format() const { return format_; }
  const std::vector<int>& blocks() const { return blocks_; }

 private:
  DecoderCache(Backend& backend, const std::vector<StateSpec>& states, CacheFormat format,
               std::vector<int> blocks, bool shares_memory);

  CacheFormat format_;
  std::vector<int> blocks_;
  std::vector<int> group_of_;
  std::vector<std::shared_ptr<KvCache>> layers_;
};

}  // namespace kbit
