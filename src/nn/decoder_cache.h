#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/recurrent.h"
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

/// The storage of a decoder's KV cache and recurrent states. A block id means the same tokens in
/// every layer of a KV group (see StateGroups), and a slot id the same state in every recurrent
/// layer. The engine's CacheManager decides which sequence has which block and slot.
class DecoderCache {
 public:
  DecoderCache(Backend& backend, const DecoderSpec& spec, CacheFormat format, CacheSize size);
  /// A cache for batches of whole sequences, as in training. Nothing is read after its forward
  /// pass, so all layers are one group, those of one shape reuse the same memory, and there are no
  /// slots.
  static DecoderCache for_whole_sequences(Backend& backend, const DecoderSpec& spec,
                                          CacheFormat format, int blocks);
  /// For each group, the bytes of one KV block over all its layers.
  static std::vector<std::uint64_t> block_bytes(const Backend& backend, const DecoderSpec& spec,
                                                CacheFormat format);
  /// The bytes of one KV block in a cache for whole sequences.
  static std::uint64_t whole_sequence_block_bytes(const Backend& backend, const DecoderSpec& spec,
                                                  Compute compute);

  /// The storage for entry `state` of DecoderSpec::states(). A SharedKv gets its source's.
  KvCache& layer(int state) { return *layers_[state]; }
  /// The batch's layout with the block tables of that state's group.
  BatchLayout layout(int state, const Batch& batch) const;
  /// Where the batch reads and saves that state, which is a Recurrent.
  RecurrentState recurrent(int state, const Batch& batch) const;

  CacheFormat format() const { return format_; }
  const CacheSize& size() const { return size_; }
  /// If so, later layers overwrite the keys and values that a SharedKv would read.
  bool holds_whole_sequences() const { return holds_whole_sequences_; }

 private:
  DecoderCache(Backend& backend, const std::vector<StateSpec>& states, CacheFormat format,
               CacheSize size, bool whole_sequences);

  CacheFormat format_;
  CacheSize size_;
  bool holds_whole_sequences_;
  StateGroups groups_;
  std::vector<std::shared_ptr<KvCache>> layers_;
  /// [slots, floats]. It is left uninitialized, so on a host a slot costs nothing until it is used.
  Tensor slots_;
};

}  // namespace kbit
