#include "backend/cuda/kernels/activations.h"
#include "backend/cuda/kernels/dequantize.h"
#include "backend/cuda/kernels/gemv.h"
#include "backend/cuda/kernels/program.h"
#include "backend/cuda/kernels/tile_formats.h"

namespace kbit::cuda {
namespace {

constexpr int kUnitRows = 2 * kPanelRows;

/// Each warp's partial sums. The padding spreads the tokens over the shared-memory banks.
template <int Warps, int Tokens>
struct UnitSums {
  float values[Warps][Tokens][kUnitRows + 4];
};

/// The two panels that a block multiplies by.
class Unit {
 public:
  KBIT_DEVICE Unit(const GemvArgs& args, int expert) : a_(args), first_(a_.parts_of(expert)) {
    int unit = block_index().y;
    if (a_.steps.gated) {
      row_ = unit * kPanelRows;
      return;
    }
    for (; unit >= units_of(first_->matrix.rows, false); ++first_) {
      unit -= units_of(first_->matrix.rows, false);
      column_ += first_->matrix.rows;
    }
    row_ = unit * kUnitRows;
  }

  KBIT_DEVICE const Part& part(int panel) const { return first_[a_.steps.gated ? panel : 0]; }
  KBIT_DEVICE int row(int panel) const { return row_ + (a_.steps.gated ? 0 : panel * kPanelRows); }

  /// A warp adds up the sums of one token, and writes them to that row of the result. The row
  /// scales of layout L are applied here.
  template <Layout L, int Warps, int Tokens>
  KBIT_DEVICE void finish(const UnitSums<Warps, Tokens>& sums, int token, int y_row) const {
    const int lane = lane_index();
    const Part& own = part(lane / kPanelRows);
    const int n = row(lane / kPanelRows) + lane % kPanelRows;
    const int x_row = y_row / a_.rows_per_input;
    const bool exists = n < own.matrix.rows;
    const bool writes = exists && (!a_.steps.gated || lane < kPanelRows);
    const float residual =
        writes && a_.steps.residual ? load_value(a_.steps.residual, y_row, column_ + n) : 0;
    float product = 0;
    each<Warps>([&](int warp) { product += sums.values[warp][token][lane]; });
    if (exists) {
      if (L == Layout::int8) product *= own.matrix.scales[n] * kInt8Step;
      if (is_grouped(L)) product *= own.matrix.scales[n];
      if (a_.token_scales != nullptr) product *= a_.token_scales[x_row];
      if (own.gain != nullptr) product *= own.gain[n];
      if (own.bias != nullptr) product += own.bias[n];
      if (own.rank > 0) product += lora_update(own, n, x_row);
    }
    const float up = shuffle(product, lane ^ kPanelRows);
    if (writes)
      store_value(a_.y, y_row, column_ + n, apply_epilogue(a_.steps, product, up) + residual);
  }

 private:
  KBIT_DEVICE float lora_update(const Part& own, int n, int x_row) const {
    const auto* middle = reinterpret_cast<const float*>(a_.middle.at(x_row, own.middle_column));
    const float* b = own.lora_b + std::int64_t{n} * own.rank;
    float sum = 0;
    for (int first = 0; first < own.rank; first += kVecSize) {
      each([&](int i) { sum += first + i < own.rank ? b[first + i] * middle[first + i] : 0; });
    }
    return sum;
  }

  const GemvArgs& a_;
  const Part* first_;
  int row_ = 0;
  int column_ = 0;
};

/// The warps take a unit's tiles in turn. Weights are the tensor cores' 16 rows, and tokens their 8
/// columns.
template <class Format, int Tokens, int Warps>
class GemvUnit {
 public:
  union Shared {
    PairTable table;
    UnitSums<Warps, Tokens> sums;
  };

  KBIT_DEVICE static void run(const TensorCoreGemv& a, Shared& shared) {
    const ExpertRows* chosen = nullptr;
    if (a.expert_rows != nullptr) {
      wait_for_previous_kernel();
      chosen = a.expert_rows + block_index().x;
      if (chosen->count == 0) return;
    }
    const int first = block_index().x * Tokens;
    const int count = chosen != nullptr ? chosen->count : lesser(Tokens, a.rows - first);
    const auto y_row = [&](int token) {
      return chosen != nullptr ? chosen->rows[token] : first + token;
    };
    const Unit unit(a, chosen != nullptr ? chosen->expert : 0);

    Inputs inputs;
    each<kSets>([&](int set) {
      const int token = lesser(set * kMmaTokens + lane_index() / 4, count - 1);
      inputs[set] = reinterpret_cast<const Words*>(a.x.at(y_row(token) / a.rows_per_input, 0)) +
                    lane_index() % 4 * kLaneStride;
    });
    Sums sums = {};
    multiply(unit, inputs, count, shared.table, sums);

    sync_block();
    each<2 * kSets * 4>([&](int i) {
      const int panel = i / (kSets * 4);
      const int set = i / 4 % kSets;
      const int token = set * kMmaTokens + lane_index() % 4 * 2 + i % 2;
      const int row = panel * kPanelRows + i % 4 / 2 * 8 + lane_index() / 4;
      shared.sums.values[warp_index()][token][row] = sums[panel][set][i % 4];
    });
    sync_block();
    for (int token = warp_index(); token < count; token += Warps)
      unit.finish<Format::kLayout>(shared.sums, token, y_row(token));
  }

 private:
  static constexpr int kSets = Tokens / kMmaTokens;
  static constexpr int kDepth = kSets == 1 ? Format::kDepth : 1;
  /// The distances, in 8-wide vectors of x, between two lanes and between a lane's two halves.
  static constexpr int kLaneStride = is_grouped(Format::kLayout) ? 2 : 1;
  static constexpr int kHalfStride = is_grouped(Format::kLayout) ? 1 : 4;
  using Half = typename Format::Half;
  using Tile = typename Format::Tile;
  using Inputs = const Words* [kSets];
  using Sums = float[2][kSets][4];

  /// A lane's two vectors of a token's values, for one tile.
  struct Values {
    Words halves[2];
  };

  KBIT_DEVICE static Values load_values(const Words* input, int tile) {
    return {input[tile * 8], input[tile * 8 + kHalfStride]};
  }

  KBIT_DEVICE static void multiply(const Unit& unit, const Inputs& inputs, int count,
                                   PairTable& table, Sums& sums) {
    const int tiles = unit.part(0).matrix.tiles;
    const Format panels[2] = {{unit.part(0).matrix, unit.row(0)},
                              {unit.part(1).matrix, unit.row(1)}};
    Tile ahead[kDepth][2] = {};
    const auto prefetch = [&](int slot, int tile) {
      if (tile < tiles) each<2>([&](int s) { ahead[slot][s] = panels[s].load(tile); });
    };
    each<kDepth>([&](int slot) { prefetch(slot, warp_index() + slot * Warps); });
    if constexpr (Format::kHasTable) {
      table.fill<Half, Warps * kWarpLanes>(unit.part(0).matrix.book);
      sync_block();
    }
    wait_for_previous_kernel();

    Values next = load_values(inputs[0], lesser(warp_index(), tiles - 1));
    for (int first = warp_index(); first < tiles; first += kDepth * Warps) {
      each<kDepth>([&](int slot) {
        const int tile = first + slot * Warps;
        if (tile >= tiles) return;
        Values x[kSets] = {next};
        each<kSets>([&](int set) {
          if (set > 0 && set * kMmaTokens < count) x[set] = load_values(inputs[set], tile);
        });
        next = load_values(inputs[0], lesser(tile + Warps, tiles - 1));
        const Tile pair[2] = {ahead[slot][0], ahead[slot][1]};
        prefetch(slot, tile + kDepth * Warps);
        each<2>([&](int s) { add_tile(panels[s], pair[s], x, table, sums[s]); });
      });
    }
  }

  KBIT_DEVICE static void add_tile(const Format& panel, const Tile& tile, const Values (&x)[kSets],
                                   const PairTable& table, float (&sums)[kSets][4]) {
    const auto add_operand = [&](int i, float(&to)[kSets][4]) {
      const Words a = panel.operand(tile, i, table);
      each<kSets>([&](int set) {
        const Words& b = x[set].halves[i / 2];
        multiply_add<Half>(to[set], a, b[i % 2 * 2], b[i % 2 * 2 + 1]);
      });
    };
    if constexpr (Format::kScales == 0) {
      each<4>([&](int i) { add_operand(i, sums); });
    } else {
      constexpr int kOperands = 4 / Format::kScales;
      each<Format::kScales>([&](int block) {
        float unscaled[kSets][4] = {};
        each<kOperands>([&](int i) { add_operand(block * kOperands + i, unscaled); });
        each<kSets * 4>([&](int i) {
          sums[i / 4][i % 4] += unscaled[i / 4][i % 4] * tile.scales.values[block][i % 4 / 2];
        });
      });
    }
  }
};

KBIT_DEVICE void float32_gemv(const Float32Gemv& a, UnitSums<kBlockWarps, 1>& shared) {
  wait_for_previous_kernel();
  const int y_row = block_index().x;
  const int x_row = y_row / a.rows_per_input;
  const Unit unit(a, a.expert_of(y_row));
  for (int panel = 0; panel < 2; ++panel) {
    const PackedMatrix matrix = unit.part(panel).matrix;
    const int upper = unit.row(panel) + lane_index() / 4;
    Warp warp;
    const Int8Row int8 = matrix.is_llm_int8
                             ? Int8Row(warp, a.x, x_row, a.cols, matrix.outlier_threshold)
                             : Int8Row();
    float sums[2] = {};
    for (int col = warp_index() * kHalfTileCols + lane_index() % 4 * kVecSize; col < a.cols;
         col += kBlockWarps * kHalfTileCols) {
      Vec8 x = load_inputs(matrix, a.x, x_row, col);
      each([&](int i) {
        x[i] = matrix.is_llm_int8 ? int8.seen(x[i]) : rounded(x[i], matrix.rounding);
      });
      each<2>([&](int r) {
        const Vec8 weights = load_weights(matrix, upper + 8 * r, col);
        each([&](int i) { sums[r] += rounded(weights[i], matrix.rounding) * x[i]; });
      });
    }
    each<2>([&](int r) {
      const float sum = reduce_lanes<4>(sums[r], Sum());
      if (lane_index() % 4 == 0)
        shared.values[warp_index()][0][panel * kPanelRows + 8 * r + lane_index() / 4] = sum;
    });
  }
  sync_block();
  if (warp_index() == 0) unit.finish<Layout::dense>(shared, 0, y_row);
}

KBIT_DEVICE void permute_inputs(const PermuteInputs& a) {
  const GemvArgs& gemv = a.gemv;
  const Cell at = own_vec8(static_cast<int>(a.to.stride));
  if (at.row >= gemv.rows) return;
  const int x_row = at.row / gemv.rows_per_input;
  const PackedMatrix& matrix = gemv.parts_of(gemv.expert_of(at.row))->matrix;
  store_aligned(a.to.at(at.row, at.col), a.to.dtype, load_inputs(matrix, gemv.x, x_row, at.col));
  if (at.col == 0 && a.token_scales != nullptr) a.token_scales[at.row] = gemv.token_scales[x_row];
}

KBIT_DEVICE void lora_shrink(const LoraShrink& a, Block<512>& threads) {
  const int token = block_index().y;
  int row = block_index().x;
  const LoraShrink::Term* term = a.terms;
  for (; row >= term->rank; ++term) row -= term->rank;
  float sum = 0;
  for_each_vec8(threads, a.cols, [&](int col) {
    const Vec8 factors = load_vec8(term->a, row, col, a.cols);
    const Vec8 x = load_vec8(a.x, token, col, a.cols);
    each([&](int i) { sum += factors[i] * x[i]; });
  });
  sum = threads.reduce(sum, Sum());
  if (thread_index() == 0) store_value(a.middle, token, block_index().x, sum * term->scale);
}

template <class Format>
void add_tensor_core_gemv(KernelTable& table) {
  const DType half =
      std::is_same_v<typename Format::Half, Float16> ? DType::float16 : DType::bfloat16;
  // Two resident blocks hide one's start and end behind the other's loads.
  add_kernel<GemvUnit<Format, kMmaTokens, kBlockWarps>::run, kBlockThreads, 2>(
      table, TensorCoreGemv::variant(Format::kLayout, half, kMmaTokens));
  add_kernel<GemvUnit<Format, kMaxGemvTokens, kBlockWarps>::run>(
      table, TensorCoreGemv::variant(Format::kLayout, half, kMaxGemvTokens));
}

template <Layout... Layouts>
void add_grouped_gemvs(KernelTable& table) {
  (add_tensor_core_gemv<GroupedTiles<BFloat16, Layouts>>(table), ...);
  (add_tensor_core_gemv<GroupedTiles<Float16, Layouts>>(table), ...);
}

}  // namespace

void add_gemv_kernels(KernelTable& table) {
  add_tensor_core_gemv<CodeTiles<BFloat16, 1>>(table);
  add_tensor_core_gemv<CodeTiles<BFloat16, 2>>(table);
  add_tensor_core_gemv<CodeTiles<Float16, 1>>(table);
  add_tensor_core_gemv<CodeTiles<Float16, 2>>(table);
  add_tensor_core_gemv<ByteTiles>(table);
  add_tensor_core_gemv<DenseTiles<BFloat16>>(table);
  add_tensor_core_gemv<DenseTiles<Float16>>(table);
  add_grouped_gemvs<Layout::grouped_table, Layout::grouped_int4, Layout::grouped_int5,
                    Layout::grouped_int6, Layout::grouped_int8, Layout::grouped_e4m3>(table);
  add_kernel<float32_gemv>(table);
  add_kernel<permute_inputs>(table);
  add_kernel<lora_shrink, 512>(table);
}

}  // namespace kbit::cuda
