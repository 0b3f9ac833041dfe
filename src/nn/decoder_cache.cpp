#include "nn/decoder_cache.h"

#include <utility>
#include <variant>

#include "base/error.h"

namespace kbit {

DecoderCache::DecoderCache(Backend& backend, const std::vector<StateSpec>& states,
                           CacheFormat format, std::vector<int> blocks, bool shares_memory)
    : format_(format), blocks_(std::move(blocks)), layers_(states.size()) {
  const StateGroups groups(states);
  if (groups.has_recurrent) {
    throw error("the model has recurrent layers, and kbit caches only keys and values")
        .cure("choose a model that has only attention layers");
  }
  KBIT_CHECK(shares_memory || std::ssize(blocks_) == groups.size());
  group_of_ = shares_memory ? std::vector<int>(states.size()) : groups.group_of;
  std::shared_ptr<KvCache> storage;
  for (size_t i = 0; i < states.size(); ++i) {
    const auto* kv = std::get_if<PagedKv>(&states[i]);
    if (kv == nullptr) continue;
    if (!shares_memory || !storage || storage->shape() != kv->shape) {
      const int count = blocks_[group_of_[i]];
      storage = backend.make_kv_cache(kv->shape, format.dtype(), count);
    }
    layers_[i] = storage;
  }
}

DecoderCache::DecoderCache(Backend& backend, const DecoderSpec& spec, CacheFormat format,
                           std::vector<int> blocks)
    : DecoderCache(backend, spec.states(), format, std::move(blocks), false) {}

DecoderCache DecoderCache::for_whole_sequences(Backend& backend, const DecoderSpec& spec,
                                               CacheFormat format, int blocks) {
  return {backend, spec.states(), format, {blocks}, true};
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
  AttentionShape previous;
  for (const StateSpec& state : spec.states()) {
    const auto* kv = std::get_if<PagedKv>(&state);
    if (kv == nullptr || kv->shape == previous) continue;
    bytes += backend.kv_block_bytes(kv->shape, cache_type(compute));
    previous = kv->shape;
  }
  return bytes;
}

BatchLayout DecoderCache::layout(int state, const Batch& batch) const {
  BatchLayout own = batch.layout;
  const std::int64_t sequences = own.sequences.rows() / std::ssize(blocks_);
  own.sequences = own.sequences.slice(group_of_[state] * sequences, sequences);
  return own;
}

}  // namespace kbit
