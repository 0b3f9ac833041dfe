// What the forward and backward passes of attention in training share. As in FlashAttention (Dao et
// al., 2022), they work on tiles of 64 keys by 64 queries, which fit the L1 cache. A head's rows
// lie far apart in a batch, so the work is done on copies.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/gemm_operands.h"

namespace kbit::cpu {

/// One head's columns of a float32 or float16 tensor, from a sequence's first row on.
struct HeadPlace {
  HeadPlace(const Tensor& tensor, std::int64_t first_row, std::int64_t column)
      : dtype(tensor.dtype()),
        size(size_of(dtype)),
        row_bytes(tensor.cols() * size),
        first(tensor.data<std::byte>() + first_row * row_bytes + column * size) {}

  std::byte* at(std::int64_t token) const { return first + token * row_bytes; }
  float* floats(std::int64_t token) const { return reinterpret_cast<float*>(at(token)); }

  DType dtype;
  size_t size;
  size_t row_bytes;
  std::byte* first;
};

/// One thread's GEMM operands and softmax, for sequences of up to `longest` tokens. A tile is named
/// by its first `key` and its first `query`, which are multiples of kTile.
class AttentionTiles {
 protected:
  static constexpr std::int64_t kTile = kAttentionTile;
  static constexpr std::int64_t kTileFloats = kTile * kTile;

  enum class Side { left, right };

  /// A KV head's keys or values, [tokens, head_dim], as one GEMM operand for each tile of keys.
  struct KvOperand {
    float* tile(std::int64_t key) const { return data + key / kTile * size; }

    Side side;
    std::int64_t step;
    /// The floats of a tile, and where among them its scales start.
    std::int64_t size;
    std::int64_t scales;
    float* data;
  };

  AttentionTiles(CpuBackend& backend, bool may_quantize, const AttentionParams& params,
                 std::int64_t dim, std::int64_t longest);

  /// These allocate memory that lasts as long as this object.
  float* allocate(std::int64_t floats);
  KvOperand allocate_operand(Side side);

  /// Starts a KV head of a sequence, unless it is the current one. Fills `keys_`, `values_to`, and
  /// `keys_to` unless it is null. The keys are multiplied by the attention's scale.
  void read_kv(const HeadPlace& keys, const HeadPlace& values, std::int64_t tokens,
               const KvOperand* keys_to, const KvOperand& values_to);
  /// Starts a tile of one head's queries: fills `rows_` and `queries_`, and resets `softmax_`.
  void read_queries(const HeadPlace& queries, std::int64_t query, std::int64_t head);
  /// Copies a tile's rows of a head to `to`, with a stride of `step_`.
  void gather(const HeadPlace& head, std::int64_t first, float* to) const;
  /// The right operand whose columns are a tile's rows of `x`. `room` has `dim_ + 1` rows of kTile.
  Strided transposed(const float* x, std::int64_t query, float* room) const;

  /// The number of tokens in the tile that starts at `first`.
  std::int64_t count(std::int64_t first) const { return std::min(kTile, tokens_ - first); }
  /// The number of queries in a tile, with the zeros that pad them to whole vectors.
  std::int64_t padded_count(std::int64_t query) const { return round_up(count(query), kHeadUnit); }
  /// The first tile of keys that a tile of queries sees.
  std::int64_t first_key(std::int64_t query) const;
  ScoreTile describe(float* scores, float* gradients, std::int64_t key, std::int64_t query) const;

  /// tile[key][query] = rows[key] · columns[query], where `transposed` gave the columns.
  void write_dots(const KvOperand& rows, std::int64_t key, const Strided& columns,
                  std::int64_t query, float* tile);
  /// sums[query] (+)= Σ over the tile's keys of weights[query][key] · rows[key]
  void sum_over_keys(const Strided& weights, const KvOperand& rows, std::int64_t key,
                     std::int64_t query, float* sums, Into into);
  void multiply(GemmArgs args);

  /// Has the following GEMMs prefetch a tile's rows of a head.
  void prefetch_rows(const HeadPlace& head, std::int64_t first);
  /// Has the next GEMM prefetch contiguous memory, or a tile of an operand.
  void prefetch_next(const void* memory, size_t bytes);
  void prefetch_next(const KvOperand& operand, std::int64_t key);

  CpuBackend& backend_;
  const Kernels& kernels_;
  const GemmOperands operands_;
  const AttentionParams& params_;
  const std::int64_t dim_;
  /// The stride of a tile's rows of a head.
  const std::int64_t step_;
  const std::int64_t most_tiles_;
  std::vector<Scratch<float>> buffers_;
  std::int64_t tokens_ = 0;
  const KvOperand keys_ = allocate_operand(Side::left);
  /// The rows that were last read, and room for one more.
  float* const rows_ = allocate((kTile + 1) * step_);
  Strided queries_{};
  SoftmaxState softmax_{};

 private:
  /// Makes `rows_` a tile of the operand.
  void store(const KvOperand& operand, std::int64_t key) const;
  static Strided tile_of(const KvOperand& operand, std::int64_t key);

  const int window_;
  float* const query_columns_ = allocate((dim_ + 1) * kTile);
  const std::byte* current_keys_ = nullptr;
  float slope_ = 0;
  PrefetchQueue prefetches_;
  std::span<const std::byte> ahead_;
};

}  // namespace kbit::cpu
