// The backward pass of attention, which recomputes the probabilities, so that memory grows with the
// length and not with its square. For one head, with Q, K, V and dY each [tokens, head_dim]:
//
//   P = softmax(scale · Q · Kᵀ)     dP = dY · Vᵀ     dS = P ∘ (dP - rowsum(P ∘ dP))
//   dV = Pᵀ · dY                    dQ = scale · dS · K      dK = scale · dSᵀ · Q
//
// A tile of queries passes over its keys twice: once for the two GEMMs that the softmax and the
// rowsum need, and once for the other three. So the forward pass has to save nothing but its input.
// The GEMMs are in int16 unless qkv is float32 or the CPU gains nothing by it.
#include <algorithm>
#include <deque>
#include <span>

#include "backend/cpu/attention_tiles.h"

namespace kbit::cpu {
namespace {

class TileBackward : AttentionTiles {
 public:
  TileBackward(CpuBackend& backend, bool may_quantize, const AttentionParams& params,
               std::int64_t dim, std::int64_t longest)
      : AttentionTiles(backend, may_quantize, params, dim, longest) {}

  /// Starts to sum the gradients of a sequence's KV head.
  void start(const HeadPlace& keys, const HeadPlace& values, std::int64_t tokens) {
    read_kv(keys, values, tokens, &key_rows_, values_);
    std::fill(d_kv_, d_keys(round_up(tokens, kTile)), 0.0F);
  }

  /// One tile of one query head.
  struct Queries {
    std::int64_t head;
    std::int64_t first;
    HeadPlace x;
    HeadPlace dy;
    HeadPlace dx;
  };

  /// Writes the gradients of the queries, and adds to those of the keys and values.
  void run(const Queries& queries, const Queries& next) {
    const std::int64_t query = queries.first;
    read_queries(queries.x, query, queries.head);
    gather(queries.dy, query, dy_);
    prefetch_rows(queries.dx, query);
    prefetch_rows(next.x, next.first);
    prefetch_rows(next.dy, next.first);
    compute_softmax(query);
    compute_gradients(query);
    for (std::int64_t t = 0; t < count(query); ++t)
      kernels_.scale_add(d_queries_ + t * step_, 1, nullptr, dim_, queries.dx.floats(query + t));
  }

  /// Writes the sums of dK and dV since `start`.
  void finish(const HeadPlace& keys, const HeadPlace& values, Into into) const {
    const auto write = [&](const float* from, float* to) {
      kernels_.scale_add(from, 1, into == Into::add ? to : nullptr, dim_, to);
    };
    for (std::int64_t key = 0; key < tokens_; key += kTile) {
      for (std::int64_t t = 0; t < count(key); ++t) {
        // Scaling and adding in one FMA would round differently from a part that is summed apart.
        float* d_key = d_keys(key) + t * kv_step_;
        kernels_.scale_add(d_key, params_.scale, nullptr, dim_, d_key);
        write(d_key, keys.floats(key + t));
        write(d_values(key) + t * kv_step_, values.floats(key + t));
      }
    }
  }

 private:
  /// What the first pass over the keys leaves for the second.
  struct Tile {
    float scores[kTileFloats];
    float gradients[kTileFloats];
    float tops[kTile];
  };

  void compute_softmax(std::int64_t query) {
    const Strided dy_columns = transposed(dy_, query, dy_columns_);
    for (std::int64_t key = first_key(query); key <= query; key += kTile) {
      Tile& tile = tile_at(key, query);
      prefetch_next(keys_, key);
      write_dots(values_, key, dy_columns, query, tile.gradients);
      if (key < query) prefetch_next(values_, key + kTile);
      write_dots(keys_, key, queries_, query, tile.scores);
      kernels_.tile_softmax(describe(tile.scores, tile.gradients, key, query), softmax_);
      std::ranges::copy(softmax_.tops, tile.tops);
    }
  }

  void compute_gradients(std::int64_t query) {
    const Strided query_rows = as_right(rows_, query);
    const Strided dy_rows = as_right(dy_, query);
    // The last tiles are the ones that are still in the L2 cache.
    for (std::int64_t key = query; key >= first_key(query); key -= kTile) {
      Tile& tile = tile_at(key, query);
      if (params_.softcap != 0) write_dots(keys_, key, queries_, query, dots_);
      kernels_.tile_softmax_backward(describe(tile.scores, tile.gradients, key, query), tile.tops,
                                     softmax_, dots_);
      // An operand in int16 takes half a tile. Each overwrites floats that are no longer needed,
      // so that all stay in the L1 cache.
      const Strided p = operands_.left(
          {tile.scores, kTile, count(key), count(query), tile.scores, kTile / 2, scales_});
      const Strided ds_transposed =
          operands_.transposed_left({tile.gradients, kTile, count(key), padded_count(query),
                                     tile.scores + kTileFloats / 2, kTile, scales_ + kTile});
      const Strided ds = operands_.left({tile.gradients, kTile, count(key), count(query),
                                         tile.gradients, kTile / 2, scales_ + 2 * kTile});
      const std::int64_t next_key = std::max(key - kTile, first_key(query));
      prefetch_next(d_keys(key), 2 * kTile * kv_step_ * sizeof(float));
      sum_over_keys(ds_transposed, key_rows_, key, query, d_queries_,
                    key < query ? Into::add : Into::replace);
      prefetch_next(&tile_at(next_key, query), sizeof(Tile));
      add_over_queries(ds, query_rows, key, query, d_keys(key));
      prefetch_next(key_rows_, next_key);
      add_over_queries(p, dy_rows, key, query, d_values(key));
    }
  }

  /// sums[key] += Σ over the tile's queries of weights[key][query] · rows[query]
  void add_over_queries(const Strided& weights, const Strided& rows, std::int64_t key,
                        std::int64_t query, float* sums) {
    multiply({.a = weights,
              .b = rows,
              .c = sums,
              .c_row_step = kv_step_,
              .rows = count(key),
              .cols = dim_,
              .depth = count(query),
              .adds = true});
  }

  /// Turns a tile's rows of a head into a right operand, in place.
  Strided as_right(float* x, std::int64_t query) const {
    return operands_.right({x, step_, count(query), dim_, x, step_, x + kTile * step_});
  }

  Tile& tile_at(std::int64_t key, std::int64_t query) const {
    return tiles_[(key - first_key(query)) / kTile];
  }
  float* d_keys(std::int64_t key) const { return d_kv_ + 2 * key * kv_step_; }
  float* d_values(std::int64_t key) const { return d_keys(key) + kTile * kv_step_; }

  const KvOperand key_rows_ = allocate_operand(Side::right);
  const KvOperand values_ = allocate_operand(Side::left);
  const std::int64_t kv_step_ = round_up(dim_, kHeadUnit);
  /// [tile of keys][dK, then dV][key][kv_step_]
  float* const d_kv_ = allocate(2 * most_tiles_ * kTile * kv_step_);
  const Scratch<Tile> tiles_{backend_, most_tiles_};
  /// These buffers serve one tile at a time.
  float* const dots_ = allocate(kTileFloats);
  float* const scales_ = allocate(3 * kTile);
  float* const dy_ = allocate((kTile + 1) * step_);
  float* const dy_columns_ = allocate((dim_ + 1) * kTile);
  float* const d_queries_ = allocate(kTile * step_);
};

}  // namespace

Tensor CpuBackend::attention_backward(const Tensor& qkv, const AttentionShape& shape,
                                      const BatchLayout& layout, const AttentionParams& params,
                                      const Tensor& dy) {
  const auto zone = machine_.zone("attention, backward");
  // Only float16 is saved with its values in order.
  if (qkv.dtype() == DType::bfloat16)
    return attention_backward(expand(qkv), shape, layout, params, dy);
  const std::span sequences(layout.sequences.data<SequenceRows>(), layout.sequences.rows());
  const std::int64_t dim = shape.head_dim;
  const std::int64_t group_size = shape.heads / shape.kv_heads;
  const std::int64_t kv_heads = shape.kv_heads * std::ssize(sequences);
  // A KV head's tiles of queries are dealt out to parts, which sum dK and dV apart. There is a part
  // for each query head, and one more if two threads could not share them evenly.
  const std::int64_t parts = group_size + kv_heads * group_size % 2;
  // If that leaves enough tasks, one task takes all parts. They add up in the same order either
  // way.
  const std::int64_t together = kv_heads >= 6L * machine_.pool.size() ? parts : 1;
  const std::int64_t runs = parts / together;
  const int longest = std::ranges::max(sequences, {}, &SequenceRows::rows).rows;
  std::deque<TileBackward> workers;
  while (std::ssize(workers) < machine_.pool.size())
    workers.emplace_back(*this, qkv.dtype() != DType::float32, params, dim, longest);
  Tensor dx = temporary(DType::float32, qkv.rows(), qkv.cols());
  if (layout.unused_queries) clear(dx);
  // The first task of a KV head writes to `dx`, and each later one to its own rows of `sums`.
  const Tensor sums = temporary(DType::float32, (runs - 1) * qkv.rows(), 2 * shape.kv_width());

  machine_.pool.run(kv_heads * runs, [&](std::int64_t task, int thread) {
    const SequenceRows& sequence = sequences[task / runs / shape.kv_heads];
    const std::int64_t row = sequence.first_row;
    const std::int64_t kv_head = task / runs % shape.kv_heads;
    const std::int64_t run = task % runs;
    const std::int64_t key = shape.query_width() + kv_head * dim;
    const auto gradient = [&](std::int64_t offset) {
      return run == 0 ? HeadPlace(dx, row, key + offset)
                      : HeadPlace(sums, (run - 1) * qkv.rows() + row, kv_head * dim + offset);
    };
    const auto queries = [&](std::int64_t tile) {
      const std::int64_t head = kv_head * group_size + tile % group_size;
      return TileBackward::Queries{head,
                                   tile / group_size * kAttentionTile,
                                   {qkv, row, head * dim},
                                   {dy, row, head * dim},
                                   {dx, row, head * dim}};
    };
    TileBackward& worker = workers[thread];
    const std::int64_t tiles = group_size * divide_up(sequence.rows, kAttentionTile);
    const std::int64_t skipped =
        group_size * skipped_queries(layout, sequence, kAttentionTile) / kAttentionTile;
    for (std::int64_t part = run; part < run + together; ++part) {
      worker.start({qkv, row, key}, {qkv, row, key + shape.kv_width()}, sequence.rows);
      for (std::int64_t tile = skipped + part; tile < tiles; tile += parts)
        worker.run(queries(tile), queries(tile + parts));
      worker.finish(gradient(0), gradient(shape.kv_width()),
                    part == run ? Into::replace : Into::add);
    }
  });
  if (runs == 1) return dx;
  machine_.for_each(qkv.rows(), (runs - 1) * sums.cols(), [&](std::int64_t row, int) {
    float* total = dx.data<float>(row) + shape.query_width();
    for (std::int64_t part = row; part < sums.rows(); part += qkv.rows())
      machine_.kernels.scale_add(sums.data<float>(part), 1, total, sums.cols(), total);
  });
  return dx;
}

}  // namespace kbit::cpu
