#include "nn/decoder_cache.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "base/error.h"

namespace kbit {

DecoderCache::DecoderCache(Backend& backend, const std::vector<StateSpec>& states,
                           CacheFormat format, CacheSize size, bool whole_sequences)
    : format_(format),
      size_(std::move(size)),
      holds_whole_sequences_(whole_sequences),
      groups_(states),
      layers_(states.size()) {
  if (whole_sequences) {
    std::ranges::fill(groups_.group_of, 0);
  } else {
    KBIT_CHECK(std::ssize(size_.kv_blocks) == groups_.size());
    if (groups_.slot_floats > 0) {
      KBIT_CHECK(size_.state_slots > 0);
      slots_ = backend.allocate(DType::float32, size_.state_slots, groups_.slot_floats);
    }
  }
  for (size_t i = 0; i < states.size(); ++i) {
    if (const auto* shared = std::get_if<SharedKv>(&states[i]))
      layers_[i] = layers_[shared->source];
    const auto* kv = std::get_if<PagedKv>(&states[i]);
    if (kv == nullptr) continue;
    const AttentionShape shape = kv->shape_for(whole_sequences);
    const auto reusable = std::ranges::find_if(layers_, [&](const std::shared_ptr<KvCache>& other) {
      return whole_sequences && other && other->shape() == shape;
    });
    if (reusable != layers_.end()) {
      layers_[i] = *reusable;
    } else {
      layers_[i] =
          backend.make_kv_cache(shape, format.dtype(), size_.kv_blocks[groups_.group_of[i]]);
    }
  }
}

DecoderCache::DecoderCache(Backend& backend, const DecoderSpec& spec, CacheFormat format,
                           CacheSize size)
    : DecoderCache(backend, spec.states(), format, std::move(size), false) {}

DecoderCache DecoderCache::for_whole_sequences(Backend& backend, const DecoderSpec& spec,
                                               CacheFormat format, int blocks) {
  return {backend, spec.states(), format, std::vector{blocks}, true};
}

std::vector<std::uint64_t> DecoderCache::block_bytes(const Backend& backend,
                                                     const DecoderSpec& spec, CacheFormat format) {
  const std::vector<StateSpec> states = spec.states();
  const StateGroups groups(states);
  std::vector<std::uint64_t> bytes(groups.size());
  for (size_t i = 0; i < states.size(); ++i) {
    const auto* kv = std::get_if<PagedKv>(&states[i]);
    if (kv == nullptr) continue;
    bytes[groups.group_of[i]] += backend.kv_block_bytes(kv->shape, format.dtype());
  }
  return bytes;
}

std::uint64_t DecoderCache::whole_sequence_block_bytes(const Backend& backend,
                                                       const DecoderSpec& spec, Compute compute) {
  std::uint64_t bytes = 0;
  std::vector<AttentionShape> shapes;
  for (const StateSpec& state : spec.states()) {
    const auto* kv = std::get_if<PagedKv>(&state);
    if (kv == nullptr || std::ranges::count(shapes, kv->shape_for(true)) > 0) continue;
    shapes.push_back(kv->shape_for(true));
    bytes += backend.kv_block_bytes(shapes.back(), cache_type(compute));
  }
  return bytes;
}

BatchLayout DecoderCache::layout(int state, const Batch& batch) const {
  BatchLayout own = batch.layout;
  const std::int64_t sequences = own.sequences.rows() / std::ssize(size_.kv_blocks);
  own.sequences = own.sequences.slice(groups_.group_of[state] * sequences, sequences);
  return own;
}

RecurrentState DecoderCache::recurrent(int state, const Batch& batch) const {
  KBIT_CHECK(batch.state_saves.rows() == batch.ids.rows());
  return {batch.state_sequences, batch.state_saves, slots_, groups_.offsets[state]};
}

}  // namespace kbit
