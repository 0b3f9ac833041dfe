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

/// The two panels of a unit.
class Unit {
 public:
  KBIT_DEVICE Unit(const GemvArgs& args, int expert, int unit)
      : a_(args), first_(a_.parts_of(expert)) {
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

  /// A warp writes one token's results, given the product for each lane's row. The row scales of
  /// layout L are applied here.
  template <Layout L>
  KBIT_DEVICE void finish(float product, int y_row) const {
    const int lane = lane_index();
    const Part& own = part(lane / kPanelRows);
    const int n = row(lane / kPanelRows) + lane % kPanelRows;
    const int x_row = y_row / a_.rows_per_input;
    const bool exists = n < own.matrix.rows;
    const bool writes = exists && (!a_.steps.gated || lane < kPanelRows);
    const float residual =
        writes && a_.steps.residual ? load_value(a_.steps.residual, y_row, column_ + n) : 0;
    if (exists) {
      if (L != Layout::dense) product *= own.matrix.scales[n] * (L == Layout::int8 ? kInt8Step : 1);
      if (a_.token_scales != nullptr) product *= a_.token_scales[x_row];
      if (own.gain != nullptr) product *= own.gain[n];
      if (own.bias != nullptr) product += own.bias[n];
      if (a_.lora.expansions != nullptr) product += lora_update(x_row * kMaxParts + own.number, n);
    }
    const float up = shuffle(product, lane ^ kPanelRows);
    if (writes)
      store_value(a_.y, y_row, column_ + n, apply_epilogue(a_.steps, product, up) + residual);
  }

  /// Starts to move the first `tiles` tiles of both panels to the L2 cache, with their scales.
  template <Layout L>
  KBIT_DEVICE void prefetch(int tiles) const {
    const int panel = lane_index() % 2;
    const PackedMatrix& matrix = part(panel).matrix;
    tiles = lesser(tiles, matrix.tiles);
    if (L == Layout::dense || tiles == 0 || lane_index() >= 2) return;
    prefetch_to_l2(matrix.scales + row(panel), kPanelRows * sizeof(float));
    prefetch_to_l2(matrix.tile_at(row(panel), 0), tiles * tile_bytes(L));
    if (!has_groups(L)) return;
    const int groups = ((tiles * kTileCols - 1) >> matrix.groups.shift) + 1;
    prefetch_to_l2(matrix.group_values().at(0, matrix.group_index(matrix.groups, row(panel), 0)),
                   groups * matrix.group_stride() * sizeof(Float16));
  }

 private:
  KBIT_DEVICE float lora_update(int place, int n) const {
    const ShrunkRows::Expansion own = a_.lora.expansions[place];
    const float* middle = a_.lora.middle + place * a_.lora.max_rank;
    const float* b = own.b + std::int64_t{n} * own.rank;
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

/// The tokens that a thread block takes.
class TokenSet {
 public:
  KBIT_DEVICE TokenSet(const GemvArgs& a, int size)
      : a_(a),
        chosen_(a.expert_rows != nullptr ? a.expert_rows + block_index().x : nullptr),
        size_(size) {}

  KBIT_DEVICE int count() const {
    return chosen_ != nullptr ? chosen_->count : lesser(size_, a_.rows - block_index().x * size_);
  }
  KBIT_DEVICE int expert() const { return chosen_ != nullptr ? chosen_->expert : 0; }
  KBIT_DEVICE int y_row(int token) const {
    return chosen_ != nullptr ? chosen_->rows[token] : block_index().x * size_ + token;
  }
  KBIT_DEVICE const std::byte* input(int token) const {
    return a_.x.at(y_row(token) / a_.rows_per_input, 0);
  }

 private:
  const GemvArgs& a_;
  const ExpertRows* chosen_;
  int size_;
};

/// A bfloat16 copy of a GEMV's input, times the weights of its RMSNorm. The norm's division is left
/// to the epilogue, so that one pass is enough.
template <int Warps>
class StagedInput {
 public:
  KBIT_DEVICE void fill(const TensorCoreGemv& a, const TokenSet& tokens) {
    constexpr int kThreads = Warps * kWarpLanes;
    const int vectors = a.cols / kVecSize;
    const auto load = [&](const void* row, int vector) {
      return load_aligned(
          static_cast<const std::byte*>(row) + lesser(vector, vectors - 1) * sizeof(Vec8),
          DType::float32);
    };
    for (int token = 0; token < tokens.count(); ++token) {
      const std::byte* x = tokens.input(token);
      const auto store = [&](int vector, const Vec8& values) {
        if (vector >= vectors) return;
        Words words;
        each<4>([&](int i) { words[i] = pack<BFloat16>(values[2 * i], values[2 * i + 1]); });
        vectors_[start_of(a, token) + vector] = words;
      };
      if (a.norm_weight == nullptr) {
        for (int first = thread_index(); first < vectors; first += 4 * kThreads) {
          Vec8 values[4];
          each<4>([&](int i) { values[i] = load(x, first + i * kThreads); });
          each<4>([&](int i) { store(first + i * kThreads, values[i]); });
        }
        continue;
      }
      float sum = 0;
      for (int vector = thread_index(); vector < vectors; vector += kThreads) {
        Vec8 values = load(x, vector);
        const Vec8 weights = load(a.norm_weight, vector);
        each([&](int i) {
          sum += values[i] * values[i];
          values[i] *= weights[i];
        });
        store(vector, values);
      }
      sum = Warp::reduce(sum, Sum());
      if (lane_index() == 0) squares_[token][warp_index()] = sum;
    }
  }

  KBIT_DEVICE const Words* row(const GemvArgs& a, int token) const {
    return vectors_ + start_of(a, token);
  }
  /// What the norm multiplies a token by.
  KBIT_DEVICE float factor(const TensorCoreGemv& a, int token) const {
    float sum = 0;
    each<Warps>([&](int warp) { sum += squares_[token][warp]; });
    return 1 / sqrtf(sum / static_cast<float>(a.cols) + a.epsilon);
  }

 private:
  KBIT_DEVICE static int start_of(const GemvArgs& a, int token) {
    return token * (a.cols + TensorCoreGemv::kStagedPadding) / kVecSize;
  }

  Words vectors_[TensorCoreGemv::kMaxStagedValues / kVecSize];
  float squares_[TensorCoreGemv::kMaxStagedTokens][Warps];
};

/// The warps of a unit take its tiles in turn. Weights are the tensor cores' 16 rows, and tokens
/// their 8 columns.
template <class Format, int Tokens, int Warps, int Depth>
class GemvBlock {
  using Half = typename Format::Half;
  static constexpr bool kMayStage = Tokens == kMmaTokens && std::is_same_v<Half, BFloat16>;
  using Table = typename Format::Table;
  struct Nothing {};

 public:
  struct Shared {
    union {
      Table table;
      UnitSums<Warps, Tokens> sums;
    };
    std::conditional_t<kMayStage, StagedInput<Warps>, Nothing> staged;
  };

  KBIT_DEVICE static void run(const TensorCoreGemv& a, Shared& shared) {
    if (a.expert_rows != nullptr) wait_for_previous_kernel();
    const TokenSet tokens(a, Tokens);
    if (tokens.count() == 0) return;
    const int splits = Warps / a.block_units;
    const int first_unit = block_index().y * a.block_units;
    const int units = lesser(a.block_units, a.units - first_unit);

    Sums sums = {};
    multiply(a, tokens, shared, sums);

    sync_block();
    each<2 * kSets * 4>([&](int i) {
      const int panel = i / (kSets * 4);
      const int set = i / 4 % kSets;
      const int token = set * kMmaTokens + lane_index() % 4 * 2 + i % 2;
      const int row = panel * kPanelRows + i % 4 / 2 * 8 + lane_index() / 4;
      shared.sums.values[warp_index()][token][row] = sums[panel][set][i % 4];
    });
    sync_block();
    for (int item = warp_index(); item < units * tokens.count(); item += Warps) {
      const int unit = item % units;
      const int token = item / units;
      float product = 0;
      for (int split = 0; split < splits; ++split)
        product += shared.sums.values[unit * splits + split][token][lane_index()];
      if constexpr (kMayStage) {
        if (a.norm_weight != nullptr) product *= shared.staged.factor(a, token);
      }
      Unit(a, tokens.expert(), first_unit + unit)
          .finish<Format::kLayout>(product, tokens.y_row(token));
    }
  }

 private:
  static constexpr int kSets = Tokens / kMmaTokens;
  /// The distances, in 8-wide vectors of x, between two lanes and between a lane's two halves.
  static constexpr int kLaneStride = is_grouped(Format::kLayout) ? 2 : 1;
  static constexpr int kHalfStride = is_grouped(Format::kLayout) ? 1 : 4;
  using Tile = typename Format::Tile;
  using Sums = float[2][kSets][4];

  /// A lane's two vectors of a token's values, for one tile.
  struct Values {
    Words halves[2];
  };

  KBIT_DEVICE static void multiply(const TensorCoreGemv& a, const TokenSet& tokens, Shared& shared,
                                   Sums& sums) {
    const int splits = Warps / a.block_units;
    const int split = warp_index() % splits;
    const int number = block_index().y * a.block_units + warp_index() / splits;
    const Unit unit(a, tokens.expert(), lesser(number, a.units - 1));
    const int tiles = number < a.units ? unit.part(0).matrix.tiles : 0;

    // Up to the wait, all this overlaps with the previous kernel.
    if (split == 0) unit.prefetch<Format::kLayout>(a.prefetch_tiles);
    if (a.norm_weight != nullptr && thread_index() == 0 && block_index().y == 0)
      prefetch_to_l2(a.norm_weight, a.cols * sizeof(float));
    shared.table.template fill<Half, Warps * kWarpLanes>(unit.part(0).matrix.book);
    const Format panels[2] = {{unit.part(0).matrix, unit.row(0)},
                              {unit.part(1).matrix, unit.row(1)}};
    wait_for_previous_kernel();

    // A lane without a token multiplies by zeros.
    const Words* inputs[kSets] = {};
    each<kSets>([&](int set) {
      const int token = set * kMmaTokens + lane_index() / 4;
      if (token < tokens.count()) inputs[set] = reinterpret_cast<const Words*>(tokens.input(token));
    });
    if constexpr (kMayStage) {
      if (a.x.dtype == DType::float32) {
        shared.staged.fill(a, tokens);
        if (inputs[0] != nullptr) inputs[0] = shared.staged.row(a, lane_index() / 4);
      }
    }
    Tile ahead[Depth][2] = {};
    const auto load = [&](int slot, int tile) {
      if (tile < tiles) each<2>([&](int s) { ahead[slot][s] = panels[s].load(tile); });
    };
    each<Depth>([&](int slot) { load(slot, split + slot * splits); });
    sync_block();

    Values x[kSets] = {};
    for (int first = split; first < tiles; first += Depth * splits) {
      each<Depth>([&](int slot) {
        const int tile = first + slot * splits;
        if (tile >= tiles) return;
        const int vector = tile * 8 + lane_index() % 4 * kLaneStride;
        each<kSets>([&](int set) {
          if (inputs[set] != nullptr)
            x[set] = {inputs[set][vector], inputs[set][vector + kHalfStride]};
        });
        each<2>([&](int s) { add_tile(panels[s], ahead[slot][s], x, shared.table, sums[s]); });
        load(slot, tile + Depth * splits);
      });
    }
  }

  KBIT_DEVICE static void add_tile(const Format& panel, const Tile& tile, const Values (&x)[kSets],
                                   const Table& table, float (&sums)[kSets][4]) {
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
          sums[i / 4][i % 4] +=
              unscaled[i / 4][i % 4] * unpack<Float16>(tile.scales[block] >> i % 4 / 2 * 16);
        });
      });
    }
  }
};

KBIT_DEVICE void float32_gemv(const Float32Gemv& a, UnitSums<kBlockWarps, 1>& shared) {
  wait_for_previous_kernel();
  const int y_row = block_index().x;
  const int x_row = y_row / a.rows_per_input;
  const Unit unit(a, a.expert_of(y_row), block_index().y);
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
  if (warp_index() != 0) return;
  float product = 0;
  each<kBlockWarps>([&](int warp) { product += shared.values[warp][0][lane_index()]; });
  unit.finish<Layout::dense>(product, y_row);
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

template <class Format, int Tokens, int Warps, int Depth, int MinBlocks = 1>
void add_gemv_variant(KernelTable& table) {
  const DType half =
      std::is_same_v<typename Format::Half, Float16> ? DType::float16 : DType::bfloat16;
  add_kernel<GemvBlock<Format, Tokens, Warps, Depth>::run, Warps * kWarpLanes, MinBlocks>(
      table, TensorCoreGemv::variant(Format::kLayout, half, Tokens));
}

template <class Format>
void add_tensor_core_gemv(KernelTable& table) {
  if constexpr (Format::kScales > 0) {
    // These formats need few instructions, so a block can leave half of the registers to the next
    // launch, which then starts early.
    add_gemv_variant<Format, 8, 8, Format::kDepth, 2>(table);
  } else {
    add_gemv_variant<Format, 8, 16, Format::kDepth>(table);
  }
  add_gemv_variant<Format, 16, 16, (Format::kDepth + 1) / 2>(table);
  constexpr int kMinBlocks = Format::kLayout == Layout::dense ? 2 : 1;
  add_gemv_variant<Format, 32, 8, (Format::kDepth + 1) / 2, kMinBlocks>(table);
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
}

}  // namespace kbit::cuda
