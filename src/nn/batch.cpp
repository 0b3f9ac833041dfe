#include "nn/batch.h"

#include <algorithm>
#include <numeric>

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

void BatchBuilder::add(std::span<const TokenId> sequence, int position, int count,
                       std::span<const std::vector<std::int32_t>> block_tables, int outputs) {
  const auto first_row = static_cast<int>(ids_.host.size());
  const auto ids = sequence.subspan(position, count);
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
  ids_.host.insert(ids_.host.end(), ids.begin(), ids.end());
  lengths_.host.insert(lengths_.host.end(), count, static_cast<int>(sequence.size()));
  for (int i = 0; i < count; ++i) positions_.host.push_back(position + i);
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
  std::vector<std::int32_t> table(divide_up(count, kKvBlockTokens));
  std::iota(table.begin(), table.end(), static_cast<int>(block_tables_.host.size()));
  add(sequence, 0, count, {&table, 1}, outputs);
  add_state(kNoSlot, {});
}

void BatchBuilder::add_output(int position) {
  outputs_.host.push_back(static_cast<int>(ids_.host.size()) - 1 - positions_.host.back() +
                          position);
}

Batch BatchBuilder::build() {
  return {ids_.flush(),
          {positions_.flush(), sequences_.flush(), block_tables_.flush(), lengths_.flush()},
          outputs_.flush(),
          state_sequences_.flush(),
          state_saves_.flush()};
}

}  // namespace kbit
