// The tensor-core tiles of FlashAttention, forward and backward. A block has four warps, and each
// owns 16 rows, of which a lane holds parts of two: lane / 4 and the eighth after it. Each step
// multiplies them by 32 other rows.
#pragma once

#include "backend/cuda/kernels/scores.h"
#include "backend/cuda/kernels/vec8.h"

namespace kbit::cuda {

inline constexpr int kWarpRows = 16;
inline constexpr int kAttentionThreads = kOwnedRows / kWarpRows * kWarpLanes;
inline constexpr int kStepRows = kKvBlockTokens;

/// A lane's part of [16, Cols] sums: value i of block b is in row(i) and column col(b, i).
template <int Cols>
struct WarpSums {
  static constexpr int kBlocks = Cols / 8;
  float blocks[kBlocks][4] = {};

  KBIT_DEVICE static int col(int block, int i) { return block * 8 + lane_index() % 4 * 2 + i % 2; }

  /// Calls `visit(block, i)` for the values in the lane's upper (0) or lower (1) row.
  template <class Visitor>
  KBIT_DEVICE static void each_in_row(int row, const Visitor& visit) {
    each<2 * kBlocks>([&](int j) { visit(j / 2, 2 * row + j % 2); });
  }

  /// Writes the lane's upper or lower row before `cols`, in float32.
  KBIT_DEVICE void store_row(int row, float factor, std::byte* target, int cols) const {
    struct alignas(8) Pair {
      float values[2];
    };
    auto* to = reinterpret_cast<float*>(target);
    if (cols >= Cols && is_aligned(to)) {
      each<kBlocks>([&](int b) {
        *reinterpret_cast<Pair*>(to + col(b, 0)) = {blocks[b][2 * row] * factor,
                                                    blocks[b][2 * row + 1] * factor};
      });
      return;
    }
    each_in_row(row, [&](int b, int i) {
      if (col(b, i) < cols) to[col(b, i)] = blocks[b][i] * factor;
    });
  }
};

using WarpScores = WarpSums<kStepRows>;

/// The number, among the block's rows, of the lane's upper (0) or lower (1) row.
KBIT_DEVICE int owned_row(int upper_or_lower) {
  return warp_index() * kWarpRows + upper_or_lower * 8 + lane_index() / 4;
}

/// 16-bit heads in shared memory, laid out so that the same 8-wide vector of eight rows lies in
/// different banks. Narrow tiles have the swizzled layout of warpgroup MMAs, and must start at a
/// multiple of 1,024 bytes. Wide ones leave too few registers for either, and have padded rows.
template <int Rows, int Width>
class HeadTile {
 public:
  /// `source(row)` gives a head of `cols` values, or null for zeros. `any` is some valid address.
  template <class Source>
  KBIT_DEVICE void start_loading(int cols, const std::byte* any, const Source& source) {
    constexpr int kRowsAtOnce = kAttentionThreads / 8;
    each<Rows / kRowsAtOnce>([&](int round) {
      const int row = round * kRowsAtOnce + thread_index() / 8;
      const std::byte* head = source(row);
      each<kVectors / 8>([&](int part) {
        const int vec = part * 8 + thread_index() % 8;
        const bool is_present = head != nullptr && vec * kVecSize < cols;
        start_copy(&vectors_[place(row, vec)],
                   reinterpret_cast<const Words*>(is_present ? head : any) + (is_present ? vec : 0),
                   is_present);
      });
    });
  }

  /// Columns 16k on of this warp's rows, as the A operand of an MMA.
  KBIT_DEVICE Words operator[](int k) const {
    const int row = warp_index() * kWarpRows + lane_index() % 16;
    return load_matrices<false>(&vectors_[place(row, 2 * k + lane_index() / 16)]);
  }

  /// products + own · tileᵀ, where `own[k]` is an A operand.
  template <class Half, class Own>
  KBIT_DEVICE WarpScores dots_with(const Own& own, WarpScores products = {}) const {
    if (uses_warpgroups()) {
      static_assert(Rows == kStepRows);
      Words a[Width / 16];
      each<Width / 16>([&](int k) { a[k] = own[k]; });
      run_warpgroup_mmas(products.blocks, [&] {
        each<Width / 16>([&](int k) {
          start_warpgroup_mma<Half, true>(products.blocks, a[k], &vectors_[place(0, 2 * k)]);
        });
      });
      return products;
    }
    const int row = lane_index() / 16 * 8 + lane_index() % 8;
    each<Width / 16>([&](int k) {
      const Words a = own[k];
      each<Rows / 16>([&](int n) {
        const Words b = load_matrices<false>(
            &vectors_[place(row, 2 * k + lane_index() / 8 % 2) + place(16 * n, 0)]);
        multiply_add<Half>(products.blocks[2 * n], a, b[0], b[1]);
        multiply_add<Half>(products.blocks[2 * n + 1], a, b[2], b[3]);
      });
    });
    return products;
  }

  /// sums += weights · the tile's columns from `first_col` on
  template <class Half, int Cols>
  KBIT_DEVICE void add_weighted(const WarpScores& weights, int first_col,
                                WarpSums<Cols>& sums) const {
    Words a[Rows / 16];
    each<Rows / 4>([&](int i) {
      const float(&block)[4] = weights.blocks[i / 2];
      a[i / 4][i % 4] = pack<Half>(block[i % 2 * 2], block[i % 2 * 2 + 1]);
    });
    const Words* first = &vectors_[place(0, first_col / kVecSize)];
    if (uses_warpgroups()) {
      return run_warpgroup_mmas(sums.blocks, [&] {
        each<Rows / 16>([&](int k) {
          each<Cols / 64>([&](int n) {
            start_warpgroup_mma<Half, false>(sums.blocks + 8 * n, a[k],
                                             first + place(16 * k, 8 * n));
          });
        });
      });
    }
    each<Rows / 16>([&](int k) {
      each<Cols / 16>([&](int n) {
        const Words b = load_matrices<true>(
            first + place(lane_index() % 16, 2 * n + lane_index() / 16) + place(16 * k, 0));
        multiply_add<Half>(sums.blocks[2 * n], a[k], b[0], b[1]);
        multiply_add<Half>(sums.blocks[2 * n + 1], a[k], b[2], b[3]);
      });
    });
  }

  /// If so, all warps of the block must multiply, even those without rows.
  KBIT_DEVICE static bool uses_warpgroups() { return kIsNarrow && has_warpgroup_mma(); }

 private:
  static constexpr bool kIsNarrow = Width <= 128;
  static constexpr int kVectors = Width / kVecSize;

  KBIT_DEVICE static int place(unsigned row, unsigned vec) {
    return static_cast<int>(kIsNarrow ? (vec / 8 * Rows + row) * 8 + (vec ^ row) % 8
                                      : row * (kVectors + 1) + vec);
  }

  Words vectors_[Rows * (kVectors + (kIsNarrow ? 0 : 1))];
};

/// Keys and their values, or queries and the gradients of their results.
template <int Rows, int Width>
struct TilePair {
  HeadTile<Rows, Width> first;
  HeadTile<Rows, Width> second;
};

/// Calls `use(step, stage)` for each step from `first` to before `end`, once `load(step, stage)`
/// has arrived. With two stages, the next step loads meanwhile.
template <class Stage, int Stages, class Load, class Use>
KBIT_DEVICE void pipeline(Stage (&stages)[Stages], int first, int end, const Load& load,
                          const Use& use) {
  if (first < end) load(first, stages[first % Stages]);
  for (int step = first; step < end; ++step) {
    wait_for_copies();
    sync_block();
    if (Stages == 2 && step + 1 < end) load(step + 1, stages[(step + 1) % Stages]);
    use(step, stages[step % Stages]);
    if (Stages == 1 || step + 1 == end) sync_block();
    if (Stages == 1 && step + 1 < end) load(step + 1, stages[0]);
  }
}

/// The slots or keys of one sequence that a block owns. See blocks_for.
struct OwnedRows {
  SequenceRows sequence;
  int first;
  /// The number of rows, which is not positive in a spare block.
  int count;

  KBIT_DEVICE OwnedRows(const AttentionTask& task, int block, int per_token) {
    const auto start = [&](int s) {
      return static_cast<int>(blocks_for(task.sequences[s].first_row, per_token, s));
    };
    const int number = find_sequence(task, block, start);
    sequence = task.sequences[number];
    first = (block - start(number)) * kOwnedRows;
    count = lesser(+kOwnedRows, sequence.rows * per_token - first);
  }
};

/// The slots of a block, and the keys that they see.
class QueryBlock {
 public:
  /// The last slots of a sequence see the most, so they go first.
  KBIT_DEVICE QueryBlock(const AttentionTask& task, int block, int blocks, int kv_head)
      : task_(task), owned_(task, blocks - 1 - block, task.group()), kv_head_(kv_head) {
    if (!exists()) return;
    const int start = task.positions[owned_.sequence.first_row] - owned_.sequence.first_row;
    first_position_ = start + token(0);
    last_position_ = start + token(kOwnedRows);
    each<2>([&](int r) {
      positions_[r] = start + token(owned_row(r));
      slopes_[r] = slope_of(task, head(owned_row(r)));
    });
  }

  KBIT_DEVICE bool exists() const {
    return owned_.count > 0 && owned_.first >= task_.first_used_slot(owned_.sequence);
  }
  KBIT_DEVICE bool has(int row) const { return row < owned_.count; }
  KBIT_DEVICE const SequenceRows& sequence() const { return owned_.sequence; }
  /// Rows past the last one repeat its slot.
  KBIT_DEVICE int slot(int row) const { return owned_.first + lesser(row, owned_.count - 1); }
  KBIT_DEVICE int token(int row) const {
    return owned_.sequence.first_row + slot(row) / task_.group();
  }
  KBIT_DEVICE int head(int row) const {
    return kv_head_ * task_.group() + slot(row) % task_.group();
  }

  // A step is kStepRows keys.
  KBIT_DEVICE int first_step() const { return task_.first_seen_from(first_position_) / kStepRows; }
  KBIT_DEVICE int end_step() const { return last_position_ / kStepRows + 1; }
  KBIT_DEVICE bool sees(int position) const { return position <= last_position_; }

  /// Turns a step's q · k into scores, and calls `visit(block, i, derivative)` for each.
  template <class Visitor>
  KBIT_DEVICE void score(WarpScores& products, int step, const Visitor& visit) const {
    const int first_key = step * kStepRows;
    if (are_scores_plain(task_, first_position_ - (first_key + kStepRows - 1),
                         last_position_ - first_key)) {
      each<WarpScores::kBlocks * 4>([&](int j) {
        products.blocks[j / 4][j % 4] *= task_.scale * kLog2E;
        visit(j / 4, j % 4, task_.scale);
      });
      return;
    }
    each<2>([&](int r) {
      WarpScores::each_in_row(r, [&](int b, int i) {
        const int distance = positions_[r] - first_key - WarpScores::col(b, i);
        const WithDerivative score = score_of(task_, products.blocks[b][i], distance, slopes_[r]);
        products.blocks[b][i] = score.value;
        visit(b, i, score.derivative);
      });
    });
  }
  KBIT_DEVICE void score(WarpScores& products, int step) const {
    score(products, step, [](int, int, float) {});
  }

 private:
  const AttentionTask& task_;
  OwnedRows owned_;
  int kv_head_;
  int first_position_ = 0;
  int last_position_ = 0;
  int positions_[2] = {};
  float slopes_[2] = {};
};

/// Turns one of the lane's rows of scores into unnormalized probabilities, and returns the factor
/// that rescales the earlier sums.
KBIT_DEVICE float exponentiate_row(WarpScores& scores, int row, OnlineSoftmax& top) {
  float largest = -HUGE_VALF;
  WarpScores::each_in_row(row,
                          [&](int b, int i) { largest = fmaxf(largest, scores.blocks[b][i]); });
  const float rescale_by =
      top.raise(reduce_lanes<4>(largest, [](float x, float y) { return fmaxf(x, y); }));
  WarpScores::each_in_row(
      row, [&](int b, int i) { scores.blocks[b][i] = top.probability(scores.blocks[b][i]); });
  return rescale_by;
}

}  // namespace kbit::cuda
