// The backward pass of attention on tensor cores, after FlashAttention-2 (Dao, 2023), in bfloat16
// with float32 sums:
//
//   P = softmax(scale · Q · Kᵀ)     dP = dY · Vᵀ     dS = scale · P ∘ (dP - rowsum(P ∘ dP))
//   dV = Pᵀ · dY                    dQ = dS · K      dK = dSᵀ · Q
//
// One kernel computes dQ and the other dK and dV, and both recompute P. So there are no atomic
// additions, and every run gives the same bits.
#include "backend/cuda/kernels/attention_tiles.h"
#include "backend/cuda/kernels/program.h"

namespace kbit::cuda {
namespace {

/// The columns of a tile. `Width` is a variant, as `tile_width` gives it.
template <int Width>
constexpr int kHeadTileCols = Width == kSlicedHeads ? kSliceWidth : Width;
template <int Width>
constexpr bool kIsWide = Width == kSlicedHeads || Width > kGradientWidth;

template <int Width>
using StepTiles = TilePair<kStepRows, kHeadTileCols<Width>>;

template <int Width>
struct BackwardTiles {
  TilePair<kOwnedRows, kHeadTileCols<Width>> owned;
  /// Most GPUs have 99 KB of shared memory for a block.
  StepTiles<Width> stages[kIsWide<Width> ? 1 : 2];
};

template <int Width>
using GradientSums = WarpSums<(kIsWide<Width> ? kGradientWidth : Width)>;

template <int Width>
KBIT_DEVICE int first_gradient_col() {
  return kIsWide<Width> ? block_index().y * kGradientWidth : 0;
}

/// Where the block's columns of the gradient start in the tiles that `walk_steps` passes on.
template <int Width>
KBIT_DEVICE int first_tile_col() {
  return Width == kSlicedHeads ? 0 : first_gradient_col<Width>();
}

/// A warp's rows of a tile, in registers if they fit.
template <int Width>
class OwnOperand {
 public:
  using Tile = HeadTile<kOwnedRows, kHeadTileCols<Width>>;

  KBIT_DEVICE explicit OwnOperand(const Tile& tile) : tile_(tile) {
    if constexpr (kIsHeld) each<Width / 16>([&](int k) { held_[k] = tile[k]; });
  }
  KBIT_DEVICE Words operator[](int k) const {
    if constexpr (kIsHeld) return held_[k];
    return tile_[k];
  }

 private:
  static constexpr bool kIsHeld = !kIsWide<Width>;
  const Tile& tile_;
  Words held_[kIsHeld ? Width / 16 : 1];
};

/// Loads the columns from `col` on. `token(row)` is negative for a row of zeros.
template <int Count, int Width, class Token>
KBIT_DEVICE void load_keys(const BackwardTask& a, int kv_head, int col,
                           TilePair<Count, Width>& tiles, const Token& token) {
  const auto heads_from = [&](int head) {
    return [&, head](int row) {
      return token(row) >= 0 ? a.qkv.at(a.key_row(token(row), head), col) : nullptr;
    };
  };
  const int cols = a.padded_dim() - col;
  tiles.first.start_loading(cols, a.qkv.data, heads_from(kv_head));
  tiles.second.start_loading(cols, a.qkv.data, heads_from(kv_head + a.shape.kv_heads));
}

/// Loads the columns from `col` on. Slots past the sequence's last are zeros.
template <int Count, int Width>
KBIT_DEVICE void load_slots(const BackwardTask& a, const SequenceRows& sequence, int kv_head,
                            int first_slot, int col, TilePair<Count, Width>& tiles) {
  const int group = a.group();
  const auto heads_of = [&](bool is_dy) {
    return [&, is_dy](int row) -> const std::byte* {
      const int slot = first_slot + row;
      if (slot >= sequence.rows * group) return nullptr;
      const int token = sequence.first_row + slot / group;
      const int head = kv_head * group + slot % group;
      return is_dy ? a.dy.at(a.dy_row(token, head), col) : a.qkv.at(a.query_row(token, head), col);
    };
  };
  tiles.first.start_loading(a.padded_dim() - col, a.qkv.data, heads_of(false));
  tiles.second.start_loading(a.padded_dim() - col, a.qkv.data, heads_of(true));
}

/// Calls `use(step, products, d_probs, tiles)` for each step, with the dot products of the owned
/// rows and the step's rows: q · k and dy · v. `load(step, col, tiles)` loads a step's rows. The
/// owned rows must be loading already, except for kSlicedHeads, which calls `load_owned(col)`.
template <int Width, class Own, class LoadOwned, class Load, class Use>
KBIT_DEVICE void walk_steps(BackwardTiles<Width>& shared, const Own& own_first,
                            const Own& own_second, int first, int end,
                            [[maybe_unused]] const LoadOwned& load_owned, const Load& load,
                            const Use& use) {
  if constexpr (Width != kSlicedHeads) {
    pipeline(
        shared.stages, first, end, [&](int step, StepTiles<Width>& tiles) { load(step, 0, tiles); },
        [&](int step, const StepTiles<Width>& tiles) {
          WarpScores products = tiles.first.template dots_with<BFloat16>(own_first);
          WarpScores d_probs = tiles.second.template dots_with<BFloat16>(own_second);
          use(step, products, d_probs, tiles);
        });
  } else {
    StepTiles<Width>& tiles = shared.stages[0];
    const int slices = grid_size().y;
    for (int step = first; step < end; ++step) {
      WarpScores products;
      WarpScores d_probs;
      // The slice with the block's own columns of the gradient comes last, and stays in the tiles.
      for (int slice = 1; slice <= slices; ++slice) {
        const int col = (block_index().y + slice) % slices * kSliceWidth;
        sync_block();
        load_owned(col);
        load(step, col, tiles);
        wait_for_copies();
        sync_block();
        products = tiles.first.template dots_with<BFloat16>(own_first, products);
        d_probs = tiles.second.template dots_with<BFloat16>(own_second, d_probs);
      }
      use(step, products, d_probs, tiles);
    }
  }
}

template <int Width>
KBIT_DEVICE void query_gradients(const QueryGradients& a, BackwardTiles<Width>& shared) {
  using Keys = StepTiles<Width>;
  const int kv_heads = a.shape.kv_heads;
  const int kv_head = block_index().x % kv_heads;
  const QueryBlock block(a, block_index().x / kv_heads, grid_size().x / kv_heads, kv_head);
  if (!block.exists()) return;
  const auto load_owned = [&](int col) {
    load_slots(a, block.sequence(), kv_head, block.slot(0), col, shared.owned);
  };
  if constexpr (Width != kSlicedHeads) {
    load_owned(0);
    wait_for_copies();
    sync_block();
  }
  const OwnOperand<Width> queries(shared.owned.first);
  const OwnOperand<Width> dy(shared.owned.second);
  const auto for_steps = [&](const auto& use) {
    const auto load = [&](int step, int col, Keys& keys) {
      load_keys(a, kv_head, col, keys, [&](int row) {
        const int position = step * kStepRows + row;
        return block.sees(position) ? block.sequence().first_row + position : -1;
      });
    };
    walk_steps(shared, queries, dy, block.first_step(), block.end_step(), load_owned, load, use);
  };

  OnlineSoftmax tops[2];
  float totals[2] = {};
  float means[2] = {};
  for_steps([&](int step, WarpScores& probs, const WarpScores& d_probs, const Keys&) {
    block.score(probs, step);
    each<2>([&](int r) {
      const float rescale_by = exponentiate_row(probs, r, tops[r]);
      totals[r] *= rescale_by;
      means[r] *= rescale_by;
      WarpScores::each_in_row(r, [&](int b, int i) {
        totals[r] += probs.blocks[b][i];
        means[r] += probs.blocks[b][i] * d_probs.blocks[b][i];
      });
    });
  });
  SlotSummary summaries[2];
  each<2>([&](int r) {
    float total = reduce_lanes<4>(totals[r], Sum());
    means[r] *= add_sink(a, block.head(owned_row(r)), tops[r], total);
    summaries[r] = {tops[r].log_of(total), reduce_lanes<4>(means[r], Sum()) / total};
    if (block.has(owned_row(r)) && lane_index() % 4 == 0 && block_index().y == 0)
      a.summaries_of(block.sequence(), kv_head)[block.slot(owned_row(r))] = summaries[r];
  });

  const int first_col = first_gradient_col<Width>();
  GradientSums<Width> sums;
  for_steps([&](int step, WarpScores& scores, WarpScores& d, const Keys& keys) {
    block.score(scores, step, [&](int b, int i, float slope) {
      const SlotSummary& own = summaries[i / 2];
      d.blocks[b][i] =
          quick_exp2(scores.blocks[b][i] - own.lse) * (d.blocks[b][i] - own.mean) * slope;
    });
    keys.first.template add_weighted<BFloat16>(d, first_tile_col<Width>(), sums);
  });
  each<2>([&](int r) {
    const int row = owned_row(r);
    if (!block.has(row)) return;
    sums.store_row(r, 1, a.dx.at(a.query_row(block.token(row), block.head(row)), first_col),
                   a.shape.head_dim - first_col);
  });
}

/// Turns q · k into probabilities, and the probabilities' gradients into those of q · k.
KBIT_DEVICE void differentiate(const KeyGradients& a, const OwnedRows& keys, int kv_head,
                               int first_slot, WarpScores& probs, WarpScores& d) {
  const int group = a.group();
  const int slots = keys.sequence.rows * group;
  const SlotSummary* summaries = a.summaries_of(keys.sequence, kv_head);
  const auto set = [&](int b, int i, WithDerivative score, SlotSummary summary) {
    probs.blocks[b][i] = quick_exp2(score.value - summary.lse);
    d.blocks[b][i] = probs.blocks[b][i] * (d.blocks[b][i] - summary.mean) * score.derivative;
  };
  const int least = first_slot / group - (keys.first + kOwnedRows - 1);
  const int most = (first_slot + kStepRows - 1) / group - keys.first;
  if (first_slot + kStepRows <= slots && are_scores_plain(a, least, most)) {
    each<2 * WarpScores::kBlocks>([&](int j) {
      const SlotSummary summary = summaries[first_slot + WarpScores::col(j / 2, j)];
      each<2>([&](int r) {
        const int i = 2 * r + j % 2;
        set(j / 2, i, {probs.blocks[j / 2][i] * (a.scale * kLog2E), a.scale}, summary);
      });
    });
    return;
  }
  each<2 * WarpScores::kBlocks>([&](int j) {
    const int slot = first_slot + WarpScores::col(j / 2, j);
    const SlotSummary summary = summaries[lesser(slot, slots - 1)];
    const int position = slot < slots ? slot / group : -1;
    const float slope = slope_of(a, kv_head * group + slot % group);
    each<2>([&](int r) {
      const int i = 2 * r + j % 2;
      const int distance = position - keys.first - owned_row(r);
      set(j / 2, i, score_of(a, probs.blocks[j / 2][i], distance, slope), summary);
    });
  });
}

template <int Width>
KBIT_DEVICE void key_gradients(const KeyGradients& a, BackwardTiles<Width>& shared) {
  using Slots = StepTiles<Width>;
  const int kv_head = block_index().x % a.shape.kv_heads;
  const OwnedRows keys(a, block_index().x / a.shape.kv_heads, 1);
  if (keys.count <= 0) return;
  const int first_token = keys.sequence.first_row + keys.first;
  const auto load_owned = [&](int col) {
    load_keys(a, kv_head, col, shared.owned,
              [&](int row) { return row < keys.count ? first_token + row : -1; });
  };
  const int rows = keys.sequence.rows;
  const int end =
      a.window != 0 ? lesser(rows, keys.first + keys.count + lesser(a.window, rows)) : rows;
  const int first_slot = greater(keys.first * a.group(), a.first_used_slot(keys.sequence));
  if (first_slot >= end * a.group()) return;
  if constexpr (Width != kSlicedHeads) load_owned(0);

  const int first_col = first_gradient_col<Width>();
  GradientSums<Width> d_keys;
  GradientSums<Width> d_values;
  walk_steps(
      shared, shared.owned.first, shared.owned.second, first_slot / kStepRows,
      (end * a.group() + kStepRows - 1) / kStepRows, load_owned,
      [&](int step, int col, Slots& slots) {
        load_slots(a, keys.sequence, kv_head, step * kStepRows, col, slots);
      },
      [&](int step, WarpScores& probs, WarpScores& d, const Slots& slots) {
        differentiate(a, keys, kv_head, step * kStepRows, probs, d);
        slots.second.template add_weighted<BFloat16>(probs, first_tile_col<Width>(), d_values);
        slots.first.template add_weighted<BFloat16>(d, first_tile_col<Width>(), d_keys);
      });
  each<2>([&](int r) {
    if (owned_row(r) >= keys.count) return;
    const std::int64_t row = a.key_row(first_token + owned_row(r), kv_head);
    const int cols = a.shape.head_dim - first_col;
    d_keys.store_row(r, 1, a.dx.at(row, first_col), cols);
    d_values.store_row(r, 1, a.dx.at(row + a.shape.kv_heads, first_col), cols);
  });
}

template <int Width>
void add_backward_width(KernelTable& table) {
  add_kernel<query_gradients<Width>, kAttentionThreads>(table, Width);
  add_kernel<key_gradients<Width>, kAttentionThreads>(table, Width);
}

}  // namespace

void add_attention_backward_kernels(KernelTable& table) {
  add_backward_width<64>(table);
  add_backward_width<128>(table);
  add_backward_width<256>(table);
  add_backward_width<kSlicedHeads>(table);
}

}  // namespace kbit::cuda
