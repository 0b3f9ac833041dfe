// The forward pass of attention in training, with both GEMMs in int16. For one head, with Q, K and
// V each [tokens, head_dim]:
//
//   Y = softmax(scale · Q · Kᵀ) · V
//
// A task takes one tile of queries, for all query heads of a KV head. Its bits depend only on its
// own sequence.
#include <deque>
#include <span>
#include <vector>

#include "backend/cpu/attention_tiles.h"

namespace kbit::cpu {
namespace {

struct QueryTile {
  const SequenceRows* sequence;
  std::int64_t kv_head;
  std::int64_t query;
};

class TileForward : AttentionTiles {
 public:
  TileForward(CpuBackend& backend, const AttentionShape& shape, const AttentionParams& params,
              std::int64_t longest)
      : AttentionTiles(backend, true, params, shape.head_dim, longest), shape_(shape) {}

  void run(const Tensor& qkv, const QueryTile& tile, const Tensor& y) {
    const std::int64_t first_row = tile.sequence->first_row;
    const std::int64_t column = shape_.query_width() + tile.kv_head * dim_;
    // A thread takes consecutive tasks, so it seldom has to read another KV head.
    read_kv({qkv, first_row, column}, {qkv, first_row, column + shape_.kv_width()},
            tile.sequence->rows, nullptr, values_);
    const std::int64_t group_size = shape_.heads / shape_.kv_heads;
    for (std::int64_t i = 0; i < group_size; ++i) {
      const std::int64_t head = tile.kv_head * group_size + i;
      const HeadPlace out(y, first_row, head * dim_);
      read_queries({qkv, first_row, head * dim_}, tile.query, head);
      prefetch_rows(out, tile.query);
      const bool is_last = i + 1 == group_size;
      prefetch_rows({qkv, first_row, (is_last ? head - i : head + 1) * dim_},
                    is_last ? tile.query + kTile : tile.query);
      attend(tile.query, out);
    }
  }

 private:
  void attend(std::int64_t query, const HeadPlace& out) {
    for (std::int64_t key = first_key(query); key <= query; key += kTile) {
      prefetch_next(values_, key);
      write_dots(keys_, key, queries_, query, scores_);
      const bool rescales = kernels_.tile_softmax(describe(scores_, nullptr, key, query), softmax_);
      const Into into = key > first_key(query) ? Into::add : Into::replace;
      if (rescales && into == Into::add) rescale_sums(query);
      const Strided weights = operands_.transposed_left(
          {scores_, kTile, count(key), padded_count(query), scores_, kTile, scores_ + kTileFloats});
      prefetch_next(keys_, key < query ? key + kTile : first_key(query));
      sum_over_keys(weights, values_, key, query, sums_, into);
    }
    for (std::int64_t t = 0; t < count(query); ++t) {
      kernels_.scale_add(sums_ + t * step_, 1 / softmax_.totals[t], nullptr, dim_,
                         out.floats(query + t));
    }
  }

  void rescale_sums(std::int64_t query) const {
    for (std::int64_t t = 0; t < count(query); ++t) {
      float* sum = sums_ + t * step_;
      const float correction = softmax_.corrections[t];
      if (correction != 1) kernels_.scale_add(sum, correction, nullptr, dim_, sum);
    }
  }

  const AttentionShape shape_;
  const KvOperand values_ = allocate_operand(Side::right);
  /// A tile, and the scales of its columns.
  float* const scores_ = allocate(kTileFloats + kTile);
  float* const sums_ = allocate(kTile * step_);
};

}  // namespace

Tensor CpuBackend::training_attention(const Tensor& qkv, KvCache& cache, const BatchLayout& layout,
                                      const AttentionParams& params) {
  if (machine_.kernels.int16.multiply == nullptr) return attention(qkv, cache, layout, params);
  const auto zone = machine_.zone("attention");
  const AttentionShape& shape = cache.shape();
  const std::span sequences(layout.sequences.data<SequenceRows>(), layout.sequences.rows());
  std::vector<QueryTile> tiles;
  for (const SequenceRows& sequence : sequences) {
    for (int kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
      for (int query = skipped_queries(layout, sequence, kAttentionTile); query < sequence.rows;
           query += kAttentionTile)
        tiles.push_back({&sequence, kv_head, query});
    }
  }
  Tensor y = temporary(DType::float32, qkv.rows(), shape.output_width());
  const int longest = std::ranges::max(sequences, {}, &SequenceRows::rows).rows;
  std::deque<TileForward> workers;
  while (std::ssize(workers) < machine_.pool.size())
    workers.emplace_back(*this, shape, params, longest);
  machine_.pool.run(std::ssize(tiles), [&](std::int64_t task, int thread) {
    workers[thread].run(qkv, tiles[task], y);
  });
  return y;
}

}  // namespace kbit::cpu
