// The seam between the CPU back end, which divides work among threads, and the kernels, which are
// compiled once for each instruction set and see only plain structs and pointers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/activation.h"
#include "backend/cpu/prefetch_queue.h"
#include "base/dtype.h"
#include "quant/code_book.h"

namespace kbit::cpu {

struct OptimizerBlock;

// ---- Weights ----
//
// A matrix is cut into panels of `Kernels::panel_rows` rows (two vectors), and each panel into
// blocks of 64 columns, stored one after the other. Within a block the rows are interleaved word by
// word, so a vector's lanes are different outputs and nothing is ever summed across lanes. The
// rows' scales follow the block's words. Padding is zero.

inline constexpr int kBlock = 64;

enum class Layout {
  /// Words of eight 4-bit codes, as bitsandbytes stores them; float16 scales. Integer arithmetic.
  codes,
  /// Words of four int8 weights, in the order of QuantizedBlock; float16 scales. Integer
  /// arithmetic.
  int8,
  /// The weights of `bytes` in two planes, so that most of a head need not be read: see
  /// kernels/plane_blocks.h. `coarse_plane` is the same memory, without the second plane.
  bit_planes,
  coarse_plane,
  /// As `codes`, with float32 scales and arithmetic.
  exact_codes,
  /// Words of one weight, of two, and half words of one.
  float32,
  bfloat16,
  float16,
};

/// Never out of line, so kernels of any instruction set may call it.
[[gnu::always_inline]] constexpr bool has_integers(Layout layout) {
  return layout <= Layout::coarse_plane;
}

/// The largest magnitude of a weight in `planes`, which leaves room for its coarse value.
inline constexpr int kBitPlaneMax = 125;

/// How a core draws most from memory. It changes no bit.
struct GemvPrefetch {
  /// Whether it reads several panels at once.
  bool interleaves;
  /// How many bytes ahead it asks.
  int ahead;
};

struct PackedMatrix {
  Layout layout;
  std::byte* data;
  /// For `planes`, the second one.
  std::byte* remainders;
  int blocks;
  /// Whether each half of a block of codes has its own scales.
  bool split_scales;
  /// What float16 scales were divided by: a power of two that brings them into that type's range.
  float scale_unit;
  /// For `bytes`, a further factor for each row, or null.
  const float* row_scales;
  /// For `exact_codes`, the type that decoded weights are rounded to.
  DType rounding;
  const quant::CodeBook* book;
  /// The code book in integers: value i is about `(table[i] - Kernels::zero_point) * table_step`.
  std::uint8_t table[16];
  /// FP4's ±1/192 is a fraction of a step, and rounding it the same way everywhere costs 1.5% in
  /// perplexity. It is 0 in `table` and a whole step in this one, which serves that fraction of the
  /// columns.
  std::uint8_t raised_table[16];
  float table_step;
  /// Of no use to a slice of `Kernels::transpose_float32`, which is in the cache.
  GemvPrefetch gemv_prefetch;
};

// ---- Activations ----

/// 64 values of one token in 8 bits. Of each eight, the even ones come first, to meet the high
/// halves of a word of codes.
struct QuantizedBlock {
  std::int8_t values[kBlock];
  /// What a sum starts from to cancel the zero point of the weights. Where sums are narrow, for
  /// each half of the block; else for the whole, and for its second half.
  std::int32_t start[2];
  /// For each half, its scale: a pair of 16-bit integers where sums are narrow, else a float.
  std::int32_t scale[2];
};

/// A value too large to share a scale with its neighbours. It is multiplied in floating point.
struct Outlier {
  std::int32_t column;
  float value;
};

/// The threshold of InputForm::Kind::blocks.
inline constexpr float kOutlierRatio = 8;

struct QuantizedToken {
  float scale;
  std::int32_t outlier_count;
  Outlier* outliers;
};

/// How a product wants its input.
struct InputForm {
  enum class Kind {
    /// Floats, rounded to `rounding`.
    floats,
    /// bfloat16, for `Kernels::matmul_bf16`.
    pairs,
    /// QuantizedBlocks with fine scales. Outliers are above `threshold` times the token's mean
    /// magnitude, so there is at most one in that many values.
    blocks,
    /// QuantizedBlocks as LLM.int8 rounds them, with outliers from `threshold` up.
    llm_int8,
  };

  Kind kind;
  DType rounding;
  float threshold;

  bool operator==(const InputForm&) const = default;
};

/// The input of a product, as [tile][block][token of the tile], each entry 64 values.
struct Activations {
  InputForm form;
  std::byte* data;
  int tile_tokens;
  int blocks;
  /// One for each token, with QuantizedBlocks.
  QuantizedToken* tokens;
};

/// Some panels of a matrix, times some tokens.
struct MatmulArgs {
  const PackedMatrix* matrix;
  std::int64_t first_panel;
  int panels;
  const Activations* input;
  /// The start of a tile.
  std::int64_t first_token;
  int tokens;
  /// [tokens][panels * panel_rows]
  float* out;
  /// The `first_token` of the caller's next product, whose input is fetched meanwhile.
  std::int64_t next_token = first_token;
  /// Granted towards the end of a product with many tokens.
  PrefetchQueue* prefetches = nullptr;
};

/// Part of a row of a product: values * gain + bias. Those two may be null.
struct Projected {
  const float* values;
  const float* gain;
  const float* bias;
};

/// out = softcap(activation(y) [* up]) [+ residual], as LinearOptions has it.
struct Epilogue {
  Projected y;
  Projected up;
  Activation activation;
  float softcap;
  const float* residual;
  float* out;
  std::int64_t count;
  /// Spares reading `out` before it is written. It changes no bit.
  bool bypasses_caches = false;
};

/// A norm subtracts the one from a row, and multiplies it by the other.
struct NormStats {
  float mean;
  float inverse_deviation;
};

/// As kbit::Norm. The bias may be null.
struct RowNorm {
  const float* weight;
  const float* bias;
  float epsilon;
  std::int64_t count;
};

// ---- Frozen adapters ----

/// middle[tokens][rank] = scale * x[tokens][cols] · a[rank][cols]ᵀ
struct LoraShrinkArgs {
  const float* x;
  int tokens;
  std::int64_t cols;
  const float* a;
  int rank;
  float scale;
  float* middle;
};

/// out[tokens][cols] += middle[tokens][rank] · bᵀ, with `b` as [vector of outputs][rank][lane].
struct LoraExpandArgs {
  const float* middle;
  int tokens;
  int rank;
  const float* b;
  /// Whole vectors.
  std::int64_t cols;
  float* out;
  std::int64_t stride;
};

// ---- Training ----

/// Element (i, j) is at `data + i * row_step + j * col_step`.
struct Strided {
  const float* data;
  std::int64_t row_step;
  std::int64_t col_step = 1;
  /// Only for Int16GemmKernels.
  const float* scales = nullptr;
};

/// The widest factor that is arranged.
inline constexpr std::int64_t kNarrowColumns = 16;

/// c (+)= factor * a · b, for [rows, depth] times [depth, cols]. Each output adds its terms in
/// order, unless `b` was arranged.
struct GemmArgs {
  Strided a;
  Strided b;
  float* c;
  std::int64_t c_row_step;
  std::int64_t rows;
  std::int64_t cols;
  std::int64_t depth;
  float factor = 1;
  bool adds = false;
  /// Null, or what `Kernels::arrange` made of `b`. Then `a` must have adjacent columns.
  const float* arranged = nullptr;
  PrefetchQueue* prefetches = nullptr;
};

/// A matrix, and room for it in 16 bits, which may be `x` itself. A row of words is written in
/// whole vectors.
struct Int16Operand {
  const float* x;
  std::int64_t step;
  std::int64_t rows;
  std::int64_t cols;
  float* words;
  std::int64_t word_step;
  float* scales;
};

/// Float products at up to twice the rate, with relative errors of about √depth · 1e-5. Each row of
/// the left factor and each column of the right one gets a scale and 16-bit integers, of which two
/// neighbours share a word that moves as a float would.
struct Int16GemmKernels {
  void (*quantize_rows)(const Int16Operand& left);
  void (*quantize_columns)(const Int16Operand& right);
  /// Without a `factor`. The steps count words, but `depth` counts values.
  void (*multiply)(const GemmArgs& args);
};

// A backward product sums over a matrix's rows, along which the scales change. So the weights are
// rounded again, in k_blocks of rows that share a scale, and so are the gradients that meet them.
// Both are first mixed by the same Hadamard transform. That changes no product, but spreads a large
// value over its k_block, so that one scale suits all and there are no outliers.

inline constexpr int kBlocksPerKBlock = 4;
inline constexpr int kKBlock = kBlocksPerKBlock * kBlock;
inline constexpr int kMaxTileTokens = 6;
/// Bytes for one column's k_block of rounded weights, with its scales.
inline constexpr std::int64_t kKBlockColumnBytes = kBlocksPerKBlock * (kBlock + sizeof(float));

/// One k_block of a tile of tokens. With wide sums, the first blocks' starts are for the whole
/// k_block.
struct alignas(kLine) GradientTile {
  float scales[kMaxTileTokens];
  QuantizedBlock blocks[kBlocksPerKBlock][kMaxTileTokens];
};

/// Some columns of a matrix, from `first_row` on.
struct Columns {
  const PackedMatrix* matrix;
  std::int64_t rows;
  /// GemmOperands for all its rows, or null.
  const float* gains;
  std::int64_t first_row;
  int blocks;
  /// The start of a panel of the transpose, and how many.
  std::int64_t first_col;
  int panels;
};

/// out[tokens][panels * panel_rows] (+)= tiles · weights, for one k_block.
struct BackwardGemmArgs {
  const std::byte* weights;
  int panels;
  int blocks;
  const GradientTile* tiles;
  int tile_count;
  float* out;
  bool adds;
  /// Those of the caller's next product, which are fetched meanwhile.
  const std::byte* next_weights;
  const GradientTile* next_tiles;
  PrefetchQueue* prefetches;
};

/// A smaller share of a softmax counts as zero in a gradient: its products would be subnormal,
/// which is slow.
inline constexpr float kMinProbability = 1e-18F;

inline constexpr int kMaxScoreRows = 32;

/// Consecutive queries' keys in the backward pass of attention. The first query sees those from
/// `begin` to `position`, and each later one sees one further on.
struct ScoreRows {
  /// MatmulRunner with the keys, which become shares.
  float* scores;
  /// The gradients of the shares, which become those of the products.
  float* gradients;
  int rows;
  std::int64_t step;
  /// The length of a row, a multiple of kHeadUnit.
  int count;
  int begin;
  int position;
  float scale;
  float slope;
  float softcap;
};

// ---- Attention ----
//
// One head's share of a KV block holds its keys as [padded_dim][kKvBlockTokens], so that lanes are
// tokens, and then its values as [kKvBlockTokens][padded_dim]. Queries attend to segments of blocks
// at fixed positions, and the results merge in order: so the order of additions depends on nothing
// else. In int8, a float scale for each key follows, and then one for each value.

inline constexpr int kSegmentBlocks = 4;
/// Head sizes are padded to a multiple of this. It is also the room for a partial result's totals.
inline constexpr int kHeadUnit = 16;

struct Query {
  /// Counted from the segment's first key. It sees at least one of the segment's keys.
  int position;
  float slope;
};

/// Queries that share a key/value head, against one segment.
struct Segment {
  /// float16, float32 or int8.
  DType dtype;
  int padded_dim;
  const std::byte* kv_blocks[kSegmentBlocks];
  /// The next segment's, to ask for while these are read. Where it has none, the KV block above.
  const std::byte* next_kv_blocks[kSegmentBlocks];
  /// [rows][padded_dim], already scaled.
  const float* queries;
  /// One for each row, with positions that never fall.
  const Query* places;
  int rows;
  /// [rows][padded_dim + kHeadUnit]: Σ e·value, the largest score m, and Σ e, where e = exp(score -
  /// m).
  float* partials;
  /// As in Scoring, except that the window is never 0.
  float softcap;
  int window;
};

/// One instruction set's kernels.
struct Kernels {
  int panel_rows;
  /// The most tokens in a tile of Activations.
  int tile_tokens;
  /// Up to this many tokens, a product is bound by memory and wants long runs of panels.
  int gemv_tokens;
  /// An entry of an integer table is within `zero_point ± table_max`.
  int zero_point;
  int table_max;

  float (*sum_of_squares)(const float* x, std::int64_t count);
  void (*optimize)(const OptimizerBlock& block);

  /// Encodes whole blocks as quant::quantize_blocks does.
  void (*quantize_4bit)(const std::byte* weights, DType dtype, std::int64_t blocks, int block_size,
                        const quant::CodeBook& book, std::uint8_t* codes, float* scales);
  /// Rounds whole blocks of kBlock weights to within kBitPlaneMax, in the order of QuantizedBlock.
  void (*quantize_lm_head)(const std::byte* weights, DType dtype, std::int64_t blocks,
                           std::int8_t* bytes, float* scales);
  /// Fills a panel of `planes`, but for its scales, from the words that it would have in `bytes`.
  /// `errors` is [blocks][panel_rows]: the squared distance of the coarse integers from the true.
  void (*split_planes)(const std::byte* words, const PackedMatrix& planes, std::int64_t panel,
                       float* errors);
  /// As quant::quantize_row without outliers. `scratch` has room for `count` floats in whole
  /// blocks.
  float (*quantize_int8_row)(const std::byte* weights, DType dtype, std::int64_t count,
                             float* scratch, std::int8_t* codes);

  NormStats (*normalize)(const float* x, const RowNorm& norm, float* y);
  /// For a part of a row that was normalized before.
  void (*normalize_again)(const float* x, const RowNorm& norm, NormStats moments, float* y);
  /// y = x * factor + other, which may be null or `y` itself.
  void (*scale_add)(const float* x, float factor, const float* other, std::int64_t count, float* y);
  /// Makes `x`, which is padded with zeros to whole blocks and may be overwritten, token `token`.
  void (*prepare)(float* x, std::int64_t count, const Activations& input, std::int64_t token);
  void (*matmul)(const MatmulArgs& args);
  /// For `bfloat16` and `exact_codes` with the CPU's bfloat16 instructions. Null without those.
  void (*matmul_bf16)(const MatmulArgs& args);
  void (*apply_epilogue)(const Epilogue& epilogue);
  void (*lora_shrink)(const LoraShrinkArgs& args);
  void (*lora_expand)(const LoraExpandArgs& args);

  void (*rope_neox)(float* x, int heads, int head_dim, const float* table, int pairs,
                    float direction);
  void (*rope_interleaved)(float* x, int heads, int head_dim, const float* table, int pairs,
                           float direction);
  void (*store_kv)(const float* key, const float* value, int head_dim, int padded_dim, DType dtype,
                   std::byte* kv_block, int slot);
  void (*attend)(const Segment& segment);
  /// Folds the next segment's partial results into the running ones.
  void (*merge)(float* running, const float* next, int rows, int padded_dim);

  /// For a factor that many rows will meet, with adjacent columns. `out` has room for
  /// `depth * kNarrowColumns` floats. Returns it, or null if arranging would not pay.
  const float* (*arrange)(const Strided& b, std::int64_t depth, std::int64_t cols, float* out);
  void (*float_gemm)(const GemmArgs& args);
  /// Null where they would be no faster.
  Int16GemmKernels int16;
  /// For a [rows, cols] matrix whose columns are adjacent.
  void (*transpose_floats)(const Strided& x, std::int64_t rows, std::int64_t cols, float* out,
                           std::int64_t out_step);
  /// Makes the columns the rows of a matrix in Layout::float32.
  void (*transpose_float32)(const Columns& columns, std::byte* slice);
  /// For at most a k_block.
  void (*transpose_k_block)(const Columns& columns, std::byte* weights);
  /// Overwrites `x`, whose rows are the tile's tokens.
  void (*quantize_gradient)(float* x, std::int64_t step, int tokens, int blocks,
                            GradientTile& tile);
  void (*gemm_backward)(const BackwardGemmArgs& args);
  /// The squared length of each of a panel's rows.
  void (*row_squares)(const PackedMatrix& matrix, std::int64_t panel, std::int64_t cols,
                      float* squares);
  /// For multiples of `panel_rows` values, which may be expanded in other portions. What is kept
  /// is not needed soon, so it bypasses the caches.
  void (*compress)(const float* x, std::int64_t count, DType dtype, std::byte* out);
  /// Likewise, but float16 stays in order, and any multiple of kHeadUnit will do for it.
  void (*expand)(const std::byte* compressed, std::int64_t count, DType dtype, float* out);
  void (*normalize_backward)(const float* x, const RowNorm& norm, const float* dy, float* dx);
  /// `epilogue.out` is the gradient of the result. `d_up` is used if there is an `up`.
  void (*epilogue_backward)(const Epilogue& epilogue, float* dy, float* d_up);
  void (*softmax_backward)(const ScoreRows& rows);
  /// x = exp(x - top), returning their sum.
  float (*exponentiate)(float* x, std::int64_t count, float top);

  /// NaN if any value is.
  float (*largest)(const float* x, std::int64_t count);
  /// Σ exp((x - top) * factor) over the values that are at least `least`.
  float (*sum_exp)(const float* x, std::int64_t count, float top, float factor, float least);
  /// The first index from `from` on whose value is at least `least`, or `count`.
  std::int64_t (*find_at_least)(const float* x, std::int64_t from, std::int64_t count, float least);
  /// Reads `count` floats, a multiple of 4096, as fast as it can, and returns their sum.
  float (*stream)(const float* x, std::int64_t count);
  /// Multiplies bytes in registers as fast as it can, and returns how many pairs.
  std::int64_t (*peak_dots)(std::int64_t rounds);
};

const Kernels& avx2_kernels();
const Kernels& avx_vnni_kernels();
const Kernels& avx512_kernels();
const Kernels& avx512_vnni_kernels();
const Kernels& neon_dot_kernels();
/// Instruction sets that only replace some kernels of avx512-vnni, or of neon-dot.
void add_avx512_bf16(Kernels& kernels);
void add_amx(Kernels& kernels);
void add_neon_i8mm(Kernels& kernels);

const Kernels& avx2_emulated_kernels();
const Kernels& avx_vnni_emulated_kernels();
/// Of both kinds of NEON.
const Kernels& neon_emulated_kernels();
const Kernels& avx512_emulated_kernels();
const Kernels& avx512_vnni_emulated_kernels();
void add_avx512_bf16_emulated(Kernels& kernels);
void add_amx_emulated(Kernels& kernels);

}  // namespace kbit::cpu
