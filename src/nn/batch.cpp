#include "nn/batch.h"

#include "base/error.h"

namespace kbit {

DecoderCache::DecoderCache(Backend& backend, const DecoderSpec& spec, CacheFormat format,
                           int blocks, Lasts lasts)
    : format_(format), blocks_(blocks) {
  for (const StateSpec& state : spec.states()) {
    const AttentionShape& shape = std::get<PagedKv>(state).shape;
    const bool shares =
        lasts == Lasts::pass && !layers_.empty() && layers_.back()->shape() == shape;
    if (shares) {
      layers_.push_back(layers_.back());
    } else {
      layers_.push_back(format.is_int8 ? backend.make_int8_kv_cache(shape, blocks)
                                       : backend.make_kv_cache(shape, format.compute, blocks));
    }
  }
}

std::uint64_t DecoderCache::kv_block_bytes(const Backend& backend, const DecoderSpec& spec,
                                           CacheFormat format) {
  std::uint64_t bytes = 0;
  for (const StateSpec& state : spec.states()) {
    const AttentionShape& shape = std::get<PagedKv>(state).shape;
    bytes += format.is_int8 ? backend.int8_kv_block_bytes(shape)
                            : backend.kv_block_bytes(shape, format.compute);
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
    bytes += backend.kv_block_bytes(kv->shape, compute);
    previous = kv->shape;
  }
  return bytes;
}

BatchBuilder::Column::Column(Backend& backend, std::int64_t rows, std::int64_t cols)
    : device(backend.allocate(DType::int32, rows, cols)) {
  host.reserve(rows * cols);
}

Tensor BatchBuilder::Column::flush() {
  const std::int64_t rows = std::ssize(host) / device.cols();
  KBIT_CHECK(rows <= device.rows());
  Tensor used = device.slice(0, rows);
  device.backend().write(used, host.data());
  host.clear();
  return used;
}

BatchBuilder::BatchBuilder(Backend& backend, int max_tokens, int max_sequences,
                           int max_sequence_blocks)
    : ids_(backend, max_tokens),
      positions_(backend, max_tokens),
      sequences_(backend, max_sequences, 3),
      block_tables_(backend, std::int64_t{max_sequences} * max_sequence_blocks),
      lengths_(backend, max_tokens),
      outputs_(backend, max_tokens) {}

void BatchBuilder::add(std::span<const TokenId> sequence, int position, int count,
                       std::span<const std::int32_t> blocks, int outputs) {
  const auto first_row = static_cast<int>(ids_.host.size());
  const auto ids = sequence.subspan(position, count);
  KBIT_CHECK(position + count <= std::ssize(blocks) * kKvBlockTokens && outputs <= count);
  sequences_.host.insert(sequences_.host.end(),
                         {first_row, count, static_cast<int>(block_tables_.host.size())});
  ids_.host.insert(ids_.host.end(), ids.begin(), ids.end());
  block_tables_.host.insert(block_tables_.host.end(), blocks.begin(), blocks.end());
  lengths_.host.insert(lengths_.host.end(), count, static_cast<int>(sequence.size()));
  for (int i = 0; i < count; ++i) positions_.host.push_back(position + i);
  for (int i = count - outputs; i < count; ++i) outputs_.host.push_back(first_row + i);
}

void BatchBuilder::add_output(int position) {
  outputs_.host.push_back(static_cast<int>(ids_.host.size()) - 1 - positions_.host.back() +
                          position);
}

Batch BatchBuilder::build() {
  return {ids_.flush(),
          {positions_.flush(), sequences_.flush(), block_tables_.flush(), lengths_.flush()},
          outputs_.flush()};
}

}  // namespace kbit
