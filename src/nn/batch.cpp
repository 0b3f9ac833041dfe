#include "nn/batch.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kbit {

BatchBuilder::Column::Column(Backend& backend, std::int64_t rows, std::int64_t cols)
    : device(backend.allocate(DType::int32, std::max<std::int64_t>(1, rows), cols)) {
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
                           int max_sequence_blocks, int kv_groups)
    : kv_groups_(kv_groups),
      ids_(backend, max_tokens),
      positions_(backend, max_tokens),
      sequences_(backend, std::int64_t{max_sequences} * kv_groups, 3),
      block_tables_(backend, std::int64_t{max_sequences} * max_sequence_blocks * kv_groups),
      lengths_(backend, max_tokens),
      outputs_(backend, max_tokens),
      state_sequences_(backend, max_sequences, 3),
      state_saves_(backend, max_tokens) {}

void BatchBuilder::add_tokens(std::span<const TokenId> sequence, int position, int count) {
  const auto ids = sequence.subspan(position, count);
  ids_.host.insert(ids_.host.end(), ids.begin(), ids.end());
  lengths_.host.insert(lengths_.host.end(), count, static_cast<int>(sequence.size()));
  for (int i = 0; i < count; ++i) positions_.host.push_back(position + i);
}

void BatchBuilder::add(std::span<const TokenId> sequence, int position, int count,
                       std::span<const std::vector<std::int32_t>> block_tables, int outputs) {
  const auto first_row = static_cast<int>(ids_.host.size());
  KBIT_CHECK(std::ssize(block_tables) == kv_groups_ && outputs <= count);
  // The rows of `sequences_` are sorted by group, so this sequence's go at the end of each group.
  const std::int64_t group_size = std::ssize(sequences_.host) / std::max(1, kv_groups_);
  for (int group = kv_groups_ - 1; group >= 0; --group) {
    const std::vector<std::int32_t>& table = block_tables[group];
    KBIT_CHECK(position + count <= std::ssize(table) * kKvBlockTokens);
    sequences_.host.insert(sequences_.host.begin() + (group + 1) * group_size,
                           {first_row, count, static_cast<int>(block_tables_.host.size())});
    // Kernels may compute the address of a freed block, though they never read it.
    for (const std::int32_t block : table) block_tables_.host.push_back(std::max(0, block));
  }
  add_tokens(sequence, position, count);
  for (int i = count - outputs; i < count; ++i) outputs_.host.push_back(first_row + i);
}

void BatchBuilder::add_state(std::int32_t slot, std::span<const StateSave> saves) {
  const auto first_row = static_cast<int>(state_saves_.host.size());
  const int count = static_cast<int>(ids_.host.size()) - first_row;
  const int position = positions_.host.at(first_row);
  KBIT_CHECK((slot == kNoSlot) == (position == 0));
  state_sequences_.host.insert(state_sequences_.host.end(), {first_row, count, slot});
  state_saves_.host.resize(ids_.host.size(), kNoSlot);
  for (const StateSave& save : saves) {
    KBIT_CHECK(save.length > position && save.length <= position + count);
    state_saves_.host[first_row + save.length - 1 - position] = save.slot;
  }
}

void BatchBuilder::add_whole(std::span<const TokenId> sequence, int count, int outputs) {
  const auto first_row = static_cast<int>(ids_.host.size());
  whole_.push_back({first_row, count, first_row, 0});
  std::vector<std::int32_t> table(divide_up(count, kKvBlockTokens));
  std::iota(table.begin(), table.end(), static_cast<int>(block_tables_.host.size()));
  add(sequence, 0, count, {&table, 1}, outputs);
  add_state(kNoSlot, {});
}

void BatchBuilder::add_branch(std::span<const TokenId> sequence, int shared, int count) {
  KBIT_CHECK(!whole_.empty() && shared >= 0 && shared < count);
  const int prefix_row = whole_.back().prefix_row;
  if (shared == 0) {
    add_whole(sequence, count);
    whole_.back().prefix_row = prefix_row;
    return;
  }
  KBIT_CHECK(
      prefix_row + shared <= std::ssize(ids_.host) &&
      positions_.host[prefix_row + shared - 1] == shared - 1 &&
      std::ranges::equal(sequence.first(shared), std::span(ids_.host).subspan(prefix_row, shared)));
  whole_.push_back({static_cast<int>(ids_.host.size()), count - shared, prefix_row, shared});
  add_tokens(sequence, shared, count - shared);
  state_saves_.host.resize(ids_.host.size(), kNoSlot);
}

void BatchBuilder::add_output(int position) {
  KBIT_CHECK(whole_.empty() || position >= whole_.back().shared);
  outputs_.host.push_back(static_cast<int>(ids_.host.size()) - 1 - positions_.host.back() +
                          position);
}

ops::UnsharedPart BatchBuilder::unshare(std::span<const Rows> sequences) const {
  std::vector<std::int32_t> sources;
  std::vector<std::int32_t> own_rows;
  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> unused_queries;
  std::vector<std::int32_t> attention_rows;
  std::vector<std::int32_t> recurrent_rows;
  int blocks = 0;
  for (const Rows& rows : sequences) {
    const auto first = static_cast<int>(sources.size());
    const int length = rows.shared + rows.count;
    for (int position = 0; position < length; ++position) {
      const bool is_own = position >= rows.shared;
      sources.push_back(position + (is_own ? rows.first_row - rows.shared : rows.prefix_row));
      if (is_own) own_rows.push_back(first + position);
      positions.push_back(position);
    }
    unused_queries.insert(unused_queries.end(), length, rows.shared);
    attention_rows.insert(attention_rows.end(), {first, length, blocks});
    recurrent_rows.insert(recurrent_rows.end(), {first, length, kNoSlot});
    blocks += static_cast<int>(divide_up(length, kKvBlockTokens));
  }
  std::vector<std::int32_t> block_table(blocks);
  std::iota(block_table.begin(), block_table.end(), 0);

  Backend& backend = ids_.device.backend();
  const auto upload = [&](const std::vector<std::int32_t>& values, std::int64_t cols = 1) {
    Tensor tensor = backend.temporary(DType::int32, std::ssize(values) / cols, cols);
    backend.write(tensor, values.data());
    return tensor;
  };
  return {.sources = upload(sources),
          .own_rows = upload(own_rows),
          .first_row = sequences.front().first_row,
          .layout = {.positions = upload(positions),
                     .sequences = upload(attention_rows, 3),
                     .block_table = upload(block_table),
                     .unused_queries = upload(unused_queries)},
          .state = {upload(recurrent_rows, 3),
                    upload(std::vector<std::int32_t>(sources.size(), kNoSlot))}};
}

std::vector<ops::UnsharedPart> BatchBuilder::unshared_parts() const {
  std::vector<ops::UnsharedPart> parts;
  if (std::ranges::all_of(whole_, [](const Rows& rows) { return rows.shared == 0; })) return parts;
  // A part is no larger than a batch without sharing may be, so it fits the same KV cache.
  for (size_t first = 0, end = 0; first < whole_.size(); first = end) {
    std::int64_t room = ids_.device.rows();
    while (end < whole_.size() && (room -= whole_[end].shared + whole_[end].count) >= 0) ++end;
    KBIT_CHECK(end > first);
    parts.push_back(unshare(std::span(whole_).subspan(first, end - first)));
  }
  return parts;
}

Batch BatchBuilder::build() {
  std::vector<ops::UnsharedPart> parts = unshared_parts();
  whole_.clear();
  return {
      .ids = ids_.flush(),
      .layout = {positions_.flush(), sequences_.flush(), block_tables_.flush(), lengths_.flush()},
      .outputs = outputs_.flush(),
      .state_sequences = state_sequences_.flush(),
      .state_saves = state_saves_.flush(),
      .unshared = std::move(parts)};
}

}  // namespace kbit
