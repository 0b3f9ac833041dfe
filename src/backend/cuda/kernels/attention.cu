// Paged attention on tensor cores, after FlashAttention-2 (Dao, 2023). A thread block owns 64 slots
// of one KV head, and walks the KV blocks through shared memory with an online softmax, in float16
// with float32 sums. Small batches split the keys among thread blocks and merge the results, as in
// Flash-Decoding, and the first split counts the sinks. attention.h has the formula and the layout.
#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/attention_tiles.h"
#include "backend/cuda/kernels/program.h"

namespace kbit::cuda {
namespace {

/// The row of the KV cache for one of a token's heads, counting its keys and then its values.
KBIT_DEVICE std::int64_t stored_row(const CachedTask& a, int token, int head) {
  const int kv_heads = a.shape.kv_heads;
  return a.key_row(sequence_of_token(a, token), head % kv_heads, a.positions[token]) +
         head / kv_heads * kKvBlockTokens;
}

KBIT_DEVICE void store_kv(const StoreKv& a) {
  const Cell at = own_vec8(a.padded_dim());
  const int token = at.row / a.stored_heads();
  const int head = at.row % a.stored_heads();
  if (token >= a.tokens) return;
  const int dim = a.shape.head_dim;
  const Vec8 values = load_vec8(a.x.from(0, head * dim), token, at.col, dim);
  store_aligned(a.cache.at(stored_row(a, token, head), at.col), a.cache.dtype, values);
}

KBIT_DEVICE void rope_and_store_kv(const RopeAndStoreKv& a) {
  const AttentionShape& shape = a.shape;
  const auto index = static_cast<std::uint32_t>(flat_index());
  const int pairs = a.padded_dim() / 2;
  const int heads = shape.heads + a.stored_heads();
  const auto pair = static_cast<int>(index % pairs);
  const auto head = static_cast<int>(index / pairs % heads);
  const auto token = static_cast<int>(index / pairs / heads);
  const bool rotates = pair < a.angles.pairs && head < shape.heads + shape.kv_heads;
  if (token >= a.tokens || (head < shape.heads && !rotates)) return;

  const int first = rotates ? a.angles.column(pair) : 2 * pair;
  const int second = first + (rotates ? a.angles.distance() : 1);
  auto* x = reinterpret_cast<float*>(a.x.at(token, head * shape.head_dim));
  RopeAngles::Pair values{first < shape.head_dim ? x[first] : 0,
                          second < shape.head_dim ? x[second] : 0};
  if (head < shape.heads) {
    values = a.angles.rotated(values, token, head, pair);
    x[first] = values.first;
    x[second] = values.second;
    return;
  }
  const std::int64_t row = stored_row(a, token, head - shape.heads);
  if (rotates) values = a.angles.rotated(values, token, head, pair);
  store_value(a.cache, row, first, values.first);
  store_value(a.cache, row, second, values.second);
}

/// The widest heads leave too few registers for a lane's queries, so most are parked in shared
/// memory.
template <int Width>
constexpr int kParkedQueries = Width > 128 ? 15 : 0;

template <int Width>
struct KvStages {
  /// sm_75 has 64 KB for a block.
  TilePair<kStepRows, Width> stages[Width > 128 ? 1 : 2];
  /// [k][thread], and only that thread touches it.
  Words parked[kParkedQueries<Width> * kAttentionThreads + 1];
};

/// A lane's part of its warp's queries, as A operands of 16 columns each.
template <int Width>
class Queries {
 public:
  KBIT_DEVICE explicit Queries(KvStages<Width>& shared) : parked_(shared.parked + thread_index()) {}

  KBIT_DEVICE void load(const PagedAttention& a, const QueryBlock& block) {
    const int dim = a.shape.head_dim;
    const float* rows[2];
    each<2>([&](int r) {
      const int row = owned_row(r);
      rows[r] = reinterpret_cast<const float*>(a.x.at(block.token(row), block.head(row) * dim));
    });
    each<Width / 16>([&](int k) {
      Words factor;
      each<4>([&](int i) {
        const float* q = rows[i % 2];
        const int col = WarpScores::col(2 * k + i / 2, 0);
        factor[i] = pack<Float16>(col < dim ? q[col] : 0, col + 1 < dim ? q[col + 1] : 0);
      });
      if (k < kHeld) {
        held_[k] = factor;
      } else {
        parked_[(k - kHeld) * kAttentionThreads] = factor;
      }
    });
  }

  KBIT_DEVICE Words operator[](int k) const {
    if (k < kHeld) return held_[k];
    return parked_[(k - kHeld) * kAttentionThreads];
  }

 private:
  static constexpr int kHeld = Width / 16 - kParkedQueries<Width>;

  Words held_[kHeld] = {};
  Words* parked_;
};

/// The steps of keys that this thread block takes.
struct KeySplit {
  int first;
  int end;

  KBIT_DEVICE explicit KeySplit(const QueryBlock& block) {
    const int steps = (block.end_step() - block.first_step() + grid_size().z - 1) / grid_size().z;
    first = block.first_step() + block_index().z * steps;
    end = lesser(first + steps, block.end_step());
  }
};

/// Starts to load the columns from `col` on of a step's keys or values, which begin at row `start`
/// of the KV cache. What lies past the last token may be anything, even NaN, so it loads as zeros.
template <int Width>
KBIT_DEVICE void load_cached(const PagedAttention& a, const QueryBlock& block, int step,
                             std::int64_t start, int col, HeadTile<kStepRows, Width>& tile) {
  tile.start_loading(a.padded_dim() - col, a.cache.data, [&](int row) {
    return block.sees(step * kStepRows + row) ? a.cache.at(start + row, col) : nullptr;
  });
}

/// A lane's part of `Width` columns of its warp's results, with their online softmax.
template <int Width>
class RunningResult {
 public:
  KBIT_DEVICE void add(WarpScores& scores, const HeadTile<kStepRows, Width>& values) {
    each<2>([&](int r) {
      const float rescale_by = exponentiate_row(scores, r, tops_[r]);
      totals_[r] *= rescale_by;
      WarpScores::each_in_row(r, [&](int b, int i) { totals_[r] += scores.blocks[b][i]; });
      // After the first few steps, the maximum seldom rises.
      if (rescale_by == 1) return;
      sums_.each_in_row(r, [&](int b, int i) { sums_.blocks[b][i] *= rescale_by; });
    });
    values.template add_weighted<Float16>(scores, 0, sums_);
  }

  KBIT_DEVICE void store(const PagedAttention& a, const QueryBlock& block, int first_col) {
    const int split = block_index().z;
    const int splits = grid_size().z;
    each<2>([&](int r) {
      float total = reduce_lanes<4>(totals_[r], Sum());
      const int row = owned_row(r);
      if (!block.has(row)) return;
      const float factor = split == 0 ? add_sink(a, block.head(row), tops_[r], total) : 1;
      const std::int64_t y_row =
          (std::int64_t{block.token(row)} * a.shape.heads + block.head(row)) * splits + split;
      if (splits > 1 && first_col == 0 && lane_index() % 4 == 0)
        a.lses[y_row] = tops_[r].log_of(total);
      if (splits == 1 || total != 0) {
        sums_.store_row(r, factor / total, a.y.at(y_row, first_col),
                        a.shape.value_dim() - first_col);
      }
    });
  }

 private:
  WarpSums<Width> sums_;
  OnlineSoftmax tops_[2];
  float totals_[2] = {};
};

template <int Width>
KBIT_DEVICE void paged_attention(const PagedAttention& a, KvStages<Width>& shared) {
  const int kv_head = block_index().y;
  const QueryBlock block(a, block_index().x, grid_size().x, kv_head);
  if (!block.exists()) return;
  const KeySplit steps(block);
  const bool has_rows = block.has(warp_index() * kWarpRows);

  Queries<Width> queries(shared);
  if (has_rows && steps.first < steps.end) queries.load(a, block);
  RunningResult<Width> result;
  const auto load = [&](int step, TilePair<kStepRows, Width>& kv_block) {
    const std::int64_t keys = a.key_row(block.sequence(), kv_head, step * kStepRows);
    load_cached(a, block, step, keys, 0, kv_block.first);
    load_cached(a, block, step, keys + a.value_offset(), 0, kv_block.second);
  };
  pipeline(shared.stages, steps.first, steps.end, load,
           [&](int step, const TilePair<kStepRows, Width>& kv_block) {
             if (!has_rows && !kv_block.first.uses_warpgroups()) return;
             WarpScores scores = kv_block.first.template dots_with<Float16>(queries);
             block.score(scores, step);
             result.add(scores, kv_block.second);
           });
  result.store(a, block, 0);
}

struct HeadSlices {
  HeadTile<kOwnedRows, kSliceWidth> queries;
  HeadTile<kStepRows, kSliceWidth> keys;
  HeadTile<kStepRows, kSumWidth> values;
};

/// Each part of a head's result has its own thread block, and all of those compute the scores.
KBIT_DEVICE void sliced_attention(const PagedAttention& a, HeadSlices& shared) {
  const int kv_head = block_index().y % a.shape.kv_heads;
  const int first_col = block_index().y / a.shape.kv_heads * kSumWidth;
  const QueryBlock block(a, block_index().x, grid_size().x, kv_head);
  if (!block.exists()) return;
  const KeySplit steps(block);
  const bool has_rows = block.has(warp_index() * kWarpRows);

  RunningResult<kSumWidth> result;
  for (int step = steps.first; step < steps.end; ++step) {
    const std::int64_t keys = a.key_row(block.sequence(), kv_head, step * kStepRows);
    WarpScores scores;
    for (int col = 0; col < a.padded_dim(); col += kSliceWidth) {
      sync_block();
      shared.queries.start_loading(a.padded_dim() - col, a.x.data, [&](int row) {
        return block.has(row) ? a.x.at(block.token(row), block.head(row) * a.padded_dim() + col)
                              : nullptr;
      });
      load_cached(a, block, step, keys, col, shared.keys);
      if (col == 0) load_cached(a, block, step, keys + a.value_offset(), first_col, shared.values);
      wait_for_copies();
      sync_block();
      scores = shared.keys.dots_with<Float16>(shared.queries, scores);
    }
    if (!has_rows) continue;
    block.score(scores, step);
    result.add(scores, shared.values);
  }
  result.store(a, block, first_col);
}

constexpr int kMergeThreads = 512;

// Each lane loads one split.
KBIT_DEVICE void merge_splits(const MergeSplits& a) {
  const int row = block_index().x;
  const std::int64_t own = std::int64_t{row} * a.splits + lane_index();
  const float lse = lane_index() < a.splits ? a.lses[own] : -HUGE_VALF;
  const float mass = quick_exp2(lse - Warp::reduce(lse, Max()));
  const float weight = mass / Warp::reduce(mass, Sum());
  for (int col = warp_index() * kVecSize; col < a.cols;
       col += kMergeThreads / kWarpLanes * kVecSize) {
    // A split that saw no key has written nothing.
    Vec8 sum = mass != 0 ? load_vec8(a.parts, own, col, a.cols) : Vec8{};
    each([&](int i) { sum[i] = Warp::reduce(sum[i] * weight, Sum()); });
    if (lane_index() == 0) store_vec8(a.y, row, col, a.cols, sum);
  }
}

}  // namespace

void add_attention_kernels(KernelTable& table) {
  add_kernel<store_kv>(table);
  add_kernel<rope_and_store_kv>(table);
  add_kernel<paged_attention<64>, kAttentionThreads>(table, 64);
  add_kernel<paged_attention<128>, kAttentionThreads>(table, 128);
  add_kernel<paged_attention<256>, kAttentionThreads>(table, 256);
  add_kernel<sliced_attention, kAttentionThreads>(table, kSlicedHeads);
  add_kernel<merge_splits, kMergeThreads>(table);
}

}  // namespace kbit::cuda
