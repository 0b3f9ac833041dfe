#pragma once

#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {

/// Maps the rows of a tensor to the slots in the tiles of a matmul's input.
struct Slots {
  std::int64_t count;
  /// Slots in a tile.
  int width;
  /// For each slot, the row of the result that it makes, or -1 for padding. Null is the identity.
  const std::int32_t* rows = nullptr;
  /// How many rows of the result share a row of the input.
  std::int64_t fan_out = 1;

  static Slots in_order(std::int64_t rows, const Kernels& kernels) {
    return {rows, static_cast<int>(std::min<std::int64_t>(rows, kernels.tile_tokens))};
  }

  std::int64_t result_row(std::int64_t slot) const { return rows != nullptr ? rows[slot] : slot; }
};

/// The input of a matmul, normalized and then quantized or rounded as its InputForm says.
class PreparedInput {
 public:
  PreparedInput(Machine& machine, const View& x, const Slots& slots, const Norm* norm,
                const InputForm& form);
  /// Makes an empty input, for `put` to fill.
  PreparedInput(const Kernels& kernels, Backend& backend, const Slots& slots, std::int64_t cols,
                const InputForm& form);

  /// `row` has room for whole blocks, and is overwritten. Threads may fill different slots at once.
  void put(float* row, std::int64_t slot) const;
  /// Queues prefetches for the memory that `put` will write. `first` is the start of a tile.
  void prefetch_into(std::int64_t first, std::int64_t count, PrefetchQueue& prefetches) const;
  const Activations* get() const { return &activations_; }

 private:
  const Kernels& kernels_;
  std::int64_t cols_;
  std::int64_t slot_bytes_ = 0;
  std::int64_t max_outliers_ = 0;
  Scratch<std::byte> data_;
  Scratch<QuantizedToken> tokens_;
  Scratch<Outlier> outliers_;
  Activations activations_{};
};

}  // namespace kbit::cpu
