// The integer backward matmul, for fused operations that quantize dy themselves.
#pragma once

#include <functional>

#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {

/// dy of a group of matmuls, Hadamard-transformed and quantized, as [K-block][tile of tokens]. The
/// members' K-blocks are numbered consecutively.
class QuantizedGradient {
 public:
  QuantizedGradient(CpuBackend& cpu, std::span<const Weights> group, std::int64_t tokens);

  /// Quantizes the K-block that starts at row `first` of a member, for the tile that starts at
  /// `token`. The rows of `values` have room for whole blocks, and are overwritten. Threads may
  /// fill different places at once.
  void put(float* values, std::int64_t step, size_t member, std::int64_t first,
           std::int64_t token) const;
  /// Quantizes that K-block again for a single token.
  void replace(float* values, size_t member, std::int64_t first, std::int64_t token) const;
  /// Queues prefetches for the memory that `put` will write for `count` tokens.
  void prefetch_into(size_t member, std::int64_t first, std::int64_t token, std::int64_t count,
                     PrefetchQueue& prefetches) const {
    prefetches.add(tile(first_k_blocks_[member] + first / kKBlock, token),
                   divide_up(count, kernels_.tile_tokens) * sizeof(GradientTile));
  }
  void scale(std::int64_t k_block, std::int64_t token, float factor) const {
    tile(k_block, token)->scales[token % kernels_.tile_tokens] *= factor;
  }

  std::int64_t k_blocks() const { return first_k_blocks_.back(); }
  /// The tile that holds `token`, which the later tiles of that K-block follow.
  GradientTile* tile(std::int64_t k_block, std::int64_t token) const {
    return data_.at(k_block * tiles_ + token / kernels_.tile_tokens);
  }

 private:
  /// `left` is how many rows the member has from this K-block on.
  void round(float* values, std::int64_t step, std::int64_t tokens, std::int64_t left,
             GradientTile& out) const;

  const Kernels& kernels_;
  std::span<const Weights> group_;
  std::int64_t tokens_;
  std::int64_t tiles_;
  /// The number of each member's first K-block, and then the total.
  std::vector<std::int64_t> first_k_blocks_{0};
  Scratch<GradientTile> data_;
};

/// The most columns in a ResultTile.
inline constexpr std::int64_t kSliceColumns = 160;

/// A tile of dx, while it is in the CPU's cache.
struct ResultTile {
  float* values;
  std::int64_t step;
  std::int64_t first_token;
  std::int64_t tokens;
  std::int64_t first_col;
  std::int64_t cols;
};

/// dx (+)= dy · group. `update`, if given, may add to each tile first.
void matmul_transposed(Machine& machine, const QuantizedGradient& dy,
                       std::span<const Weights> group, const Tensor& dx, Into into,
                       const std::function<void(const ResultTile&)>& update = {});

}  // namespace kbit::cpu
