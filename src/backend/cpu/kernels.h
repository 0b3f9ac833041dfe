// The interface between the CPU back end, which divides work among threads, and the kernels, which
// are compiled once for each instruction set and see only plain structs and pointers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/activation.h"
#include "backend/cpu/packed_matrix.h"
#include "backend/cpu/prefetch_queue.h"
#include "base/dtype.h"
#include "quant/code_book.h"

namespace kbit::cpu {

struct OptimizerBlock;

// ---- Activations ----

/// 64 activations of one token in int8. Of each eight, the even ones come first, to line up with
/// the high nibbles of a word of codes.
struct QuantizedBlock {
  std::int8_t values[kBlock];
  /// The accumulator's initial value, which cancels the weights' zero point. With int16 sums there
  /// is one for each half of the block. With int32 sums they are for the whole block and for its
  /// second half.
  std::int32_t start[2];
  /// The scale of each half: two 16-bit multiples of the token's scale with int16 sums, and
  /// otherwise the bits of a float.
  std::int32_t scale[2];
};

/// A QuantizedBlock for weights with offsets.
struct SummedBlock : QuantizedBlock {
  /// The sums of the values in the first half, the second quarter, the second half and the last
  /// quarter. With int16 sums, each value is first multiplied by its `scale`.
  float sums[4];
};

/// An activation too large to share a scale with its neighbours. It is multiplied in floating
/// point, as in LLM.int8.
struct Outlier {
  std::int32_t column;
  float value;
};

/// The outlier threshold of InputForm::Kind::blocks.
inline constexpr float kOutlierRatio = 8;

struct QuantizedToken {
  float scale;
  std::int32_t outlier_count;
  Outlier* outliers;
};

/// The format in which a matmul reads its activations.
struct InputForm {
  enum class Kind {
    /// Floats, rounded to `rounding`.
    floats,
    /// bfloat16, for `Kernels::matmul_bf16`.
    pairs,
    /// QuantizedBlocks with a scale per block or finer. Outliers are above `threshold` times the
    /// token's mean magnitude, so there is at most one in that many values.
    blocks,
    /// The same as SummedBlocks.
    summed_blocks,
    /// QuantizedBlocks as LLM.int8 quantizes them, with outliers from `threshold` up.
    llm_int8,
  };

  Kind kind;
  DType rounding;
  float threshold;
  /// If not null, the input that each column of the matrix multiplies.
  const std::int32_t* column_order = nullptr;

  bool operator==(const InputForm&) const = default;
};

/// The input of a matmul, as [tile of tokens][block][token of the tile], each entry 64 values.
struct Activations {
  InputForm form;
  std::byte* data;
  int tile_tokens;
  int blocks;
  /// The scale and outliers of each token, if the entries are QuantizedBlocks.
  QuantizedToken* tokens;
};

/// The most tokens that take the small-batch GEMM, which reads integer weights once, in order.
inline constexpr int kSmallBatch = 32;

/// out = x · Wᵀ, for some tokens of x and some panels of W.
struct MatmulArgs {
  const PackedMatrix* matrix;
  std::int64_t first_panel;
  int panels;
  const Activations* input;
  /// This must be the start of a tile.
  std::int64_t first_token;
  int tokens;
  /// [tokens][panels * panel_rows]
  float* out;
  /// The `first_token` of the caller's next matmul, whose input is prefetched meanwhile.
  std::int64_t next_token = first_token;
  /// A GEMM issues these prefetches towards its end.
  PrefetchQueue* prefetches = nullptr;
};

/// Part of a row of a matmul's result: values * gain + bias. `gain` and `bias` may be null.
struct Projected {
  const float* values;
  const float* gain;
  const float* bias;
};

/// out = softcap(activation(y) [* up]) [+ residual], as in LinearOptions.
struct Epilogue {
  Projected y;
  Projected up;
  Activation activation;
  float softcap;
  const float* residual;
  float* out;
  std::int64_t count;
  /// Writes `out` with non-temporal stores. It does not affect results.
  bool bypasses_caches = false;
};

/// A norm subtracts `mean` from a row (0 for RMSNorm), and multiplies it by `inverse_deviation`.
struct NormStats {
  float mean;
  float inverse_deviation;
};

/// The parameters of RMSNorm, or with a bias of LayerNorm.
struct RowNorm {
  const float* weight;
  const float* bias;
  float epsilon;
  std::int64_t count;
};

// ---- LoRA inference ----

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
  /// A multiple of the lanes in a vector.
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
  /// The scale of each row (left operand) or column (right operand) in an int16 GEMM.
  const float* scales = nullptr;
};

/// The most columns that `Kernels::arrange` takes.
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
  /// Contiguous memory that the caller needs next. The int16 GEMM prefetches it at an even pace.
  const void* ahead = nullptr;
  std::int64_t ahead_bytes = 0;
};

/// A float matrix `x`, and room for its int16 form in `words`, which may alias `x`. A row of words
/// is written in whole vectors.
struct Int16Operand {
  const float* x;
  std::int64_t step;
  std::int64_t rows;
  std::int64_t cols;
  float* words;
  std::int64_t word_step;
  float* scales;
};

/// The int16 GEMM: up to twice the rate of the float GEMM, with relative errors of about √depth ·
/// 1e-5. See kernels/matmul/int16_gemm.h.
struct Int16GemmKernels {
  void (*quantize_rows)(const Int16Operand& left);
  void (*quantize_columns)(const Int16Operand& right);
  /// This ignores `factor`. The strides count words, but `depth` counts values.
  void (*multiply)(const GemmArgs& args);
};

// The backward GEMM, dx = dy · W, sums over the rows of W in K-blocks of 256. See
// kernels/matmul/gemm_backward.h.

inline constexpr int kBlocksPerKBlock = 4;
inline constexpr int kKBlock = kBlocksPerKBlock * kBlock;
inline constexpr int kMaxTileTokens = 6;
/// The bytes that one column of W takes for one K-block of requantized weights, with its scales.
inline constexpr std::int64_t kKBlockColumnBytes = kBlocksPerKBlock * (kBlock + sizeof(float));

/// One K-block of dy for a tile of tokens. With int32 sums, `start[0]` of a token's first block
/// covers the whole K-block.
struct alignas(kLine) GradientTile {
  float scales[kMaxTileTokens];
  QuantizedBlock blocks[kBlocksPerKBlock][kMaxTileTokens];
};

/// The part of a packed matrix to transpose: `blocks` times 64 rows from `first_row` on, and some
/// columns.
struct Columns {
  const PackedMatrix* matrix;
  std::int64_t rows;
  /// A factor for each row of the matrix, or null.
  const float* gains;
  std::int64_t first_row;
  int blocks;
  /// The columns, as panels of the transpose. `first_col` must start one.
  std::int64_t first_col;
  int panels;
};

/// out[tokens][panels * panel_rows] (+)= tiles · weights, for one K-block.
struct BackwardGemmArgs {
  const std::byte* weights;
  int panels;
  int blocks;
  const GradientTile* tiles;
  int tile_count;
  float* out;
  bool adds;
  /// The operands of the caller's next GEMM, which are prefetched meanwhile.
  const std::byte* next_weights;
  const GradientTile* next_tiles;
  PrefetchQueue* prefetches;
};

/// A smaller softmax probability counts as zero in a gradient: its products would be subnormal,
/// which is slow.
inline constexpr float kMinProbability = 1e-18F;

/// In training, attention works on tiles of this many keys and queries. See kernels/tile_softmax.h.
inline constexpr int kAttentionTile = 64;

/// One head's scores, as [keys][kAttentionTile queries].
struct ScoreTile {
  float* scores;
  /// The gradients of the probabilities. Null in the forward pass.
  float* gradients;
  int keys;
  /// A multiple of kHeadUnit.
  int queries;
  /// The first query's position, less the first key's.
  int distance;
  /// The sliding window, which is never 0.
  int window;
  float slope;
  float softcap;
};

/// The online softmax of a tile's queries over the keys so far, with e = exp(score - top).
struct alignas(kLine) SoftmaxState {
  float tops[kAttentionTile];
  /// Σ e, and Σ e · gradient.
  float totals[kAttentionTile];
  float weighted[kAttentionTile];
  /// The factors that the last tile applied to the sums before it.
  float corrections[kAttentionTile];
};

// ---- Attention ----
//
// See kernels/attention.h for the layout of the KV cache.

inline constexpr int kSegmentBlocks = 4;
/// Head sizes are padded to a multiple of this. A partial result has as many extra floats for its
/// softmax state.
inline constexpr int kHeadUnit = 16;

struct Query {
  /// The position relative to the segment's first key. A query sees at least one key of the
  /// segment.
  int position;
  float slope;
};

/// The queries that share a KV head, and one segment of that head's keys and values.
struct Segment {
  /// The KV cache's type: float16, float32 or int8.
  DType dtype;
  int padded_dim;
  /// The padded size of a value, which in a compressed KV cache is the start of its key.
  int value_dim;
  bool is_compressed;
  const std::byte* kv_blocks[kSegmentBlocks];
  /// The next segment's KV blocks, to prefetch. Where it has none, this segment's are repeated.
  const std::byte* next_kv_blocks[kSegmentBlocks];
  /// [rows][padded_dim], already scaled.
  const float* queries;
  /// One for each row, in ascending order of position.
  const Query* places;
  int rows;
  /// [rows][value_dim + kHeadUnit]: Σ e·v, the largest score m, and Σ e, with e = exp(score - m).
  float* partials;
  /// The softcap (0 for none) and the sliding window, which is never 0.
  float softcap;
  int window;
};

// ---- Recurrent layers ----
//
// See kernels/recurrent.h.

/// out = [silu](bias + Σ weight[tap] * inputs[tap]). A null input is zeros, and so is a null bias.
struct ConvRow {
  const float* const* inputs;
  int taps;
  const float* weight;
  const float* bias;
  std::int64_t channels;
  bool silu;
  float* out;
};

/// One token's update of one panel of a head's state. `to` may be `from`.
struct ScanStep {
  const float* from;
  float* to;
  int key_dim;
  int columns;
  const float* query;
  const float* key;
  const float* value;
  /// Null without the delta rule. On entry it is Sᵀ·key, and on return the new Sᵀ·next_key, unless
  /// that key is null.
  float* recalled;
  const float* next_key;
  float decay;
  float beta;
  float skip;
  float* out;
};

/// The sums from which a softmax's entropy and its mean logit follow.
struct LogitSums {
  /// Σ exp(x - top) · (x - top)
  float weighted;
  /// Σ x
  float plain;
};

/// One row of LmHeadOps::divergence.
struct DivergenceRow {
  /// A log-probability is (logit - top) * inverse_temperature - log_total.
  struct Logits {
    float* values;
    float top;
    float log_total;
  };

  Logits student;
  Logits teacher;
  std::int64_t count;
  float inverse_temperature;
  float beta;
  /// log(1 - beta) and log(beta), for a beta between 0 and 1.
  float log_student_weight;
  float log_teacher_weight;
  float weight;
  float* results;
};

/// One instruction set's kernels.
struct Kernels {
  int panel_rows;
  /// The most tokens in a tile of Activations.
  int tile_tokens;
  /// A matmul of up to this many tokens takes the GEMV, which is the only kernel of pruned argmax.
  int gemv_tokens;
  /// An entry of an integer code table is within `zero_point ± table_max`.
  int zero_point;
  int table_max;
  /// The columns in a panel of a recurrent state.
  int scan_columns;

  float (*sum_of_squares)(const float* x, std::int64_t count);
  void (*optimize)(const OptimizerBlock& block);

  /// Quantizes whole blocks as quant::quantize_blocks does.
  void (*quantize_4bit)(const std::byte* weights, DType dtype, std::int64_t blocks, int block_size,
                        const quant::CodeBook& book, std::uint8_t* codes, float* scales);
  /// Quantizes whole blocks of kBlock weights to ±kBitPlaneMax, in the order of QuantizedBlock.
  void (*quantize_blocks_to_int8)(const std::byte* weights, DType dtype, std::int64_t blocks,
                                  std::int8_t* bytes, float* scales);
  /// out = x * factor. `out` has room for `count` rounded up to a multiple of kHeadUnit.
  void (*to_float16)(const float* x, std::int64_t count, float factor, Float16* out);
  /// Fills a panel of `bit_planes`, except its scales, from its words in Layout::int8. `errors` is
  /// [blocks][panel_rows]: the squared distance of the coarse integers from the true ones.
  void (*split_planes)(const std::byte* words, const PackedMatrix& planes, std::int64_t panel,
                       float* errors);
  /// Quantizes as quant::quantize_row does without outliers. `scratch` has room for `count` floats,
  /// rounded up to whole blocks.
  float (*quantize_int8_row)(const std::byte* weights, DType dtype, std::int64_t count,
                             float* scratch, std::int8_t* codes);

  NormStats (*normalize)(const float* x, const RowNorm& norm, float* y);
  /// Applies statistics that were computed before to a part of their row.
  void (*normalize_again)(const float* x, const RowNorm& norm, NormStats moments, float* y);
  /// y = x * factor + other, which may be null or `y` itself.
  void (*scale_add)(const float* x, float factor, const float* other, std::int64_t count, float* y);
  float (*dot)(const float* a, const float* b, std::int64_t count);
  /// Converts one token's activations into `input`. `x` is padded with zeros to whole blocks, and
  /// may be overwritten.
  void (*prepare)(float* x, std::int64_t count, const Activations& input, std::int64_t token);
  void (*matmul)(const MatmulArgs& args);
  /// The matmul for `bfloat16` and `exact_codes` on bfloat16 instructions. Null if the CPU has
  /// none.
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
  /// Stores the first or the second part of a key in a compressed KV cache, from `column` on.
  void (*store_compressed)(const float* part, int count, int column, int padded_dim, DType dtype,
                           std::byte* kv_block, int slot);
  void (*attend)(const Segment& segment);
  /// Merges the next segment's partial results into the running ones (online softmax).
  void (*merge)(float* running, const float* next, int rows, int value_dim);

  void (*convolve)(const ConvRow& row);
  void (*scan)(const ScanStep& step);
  /// out = Sᵀ·key for one panel, with the bits that `scan` gives for its next key.
  void (*recall)(const float* panel, const float* key, int key_dim, int columns, float* out);

  /// Repacks a narrow right operand of the float GEMM, whose columns are contiguous. `out` has room
  /// for `depth * kNarrowColumns` floats. Returns `out`, or null if repacking would not pay.
  const float* (*arrange)(const Strided& b, std::int64_t depth, std::int64_t cols, float* out);
  void (*float_gemm)(const GemmArgs& args);
  /// These are null where they would be no faster than the float GEMM.
  Int16GemmKernels int16;
  /// Transposes a [rows, cols] matrix whose columns are contiguous.
  void (*transpose_floats)(const Strided& x, std::int64_t rows, std::int64_t cols, float* out,
                           std::int64_t out_step);
  /// Dequantizes the columns, and makes them the rows of a matrix in Layout::float32.
  void (*transpose_float32)(const Columns& columns, std::byte* slice);
  /// Transposes and requantizes up to one K-block, for `gemm_backward`.
  void (*transpose_k_block)(const Columns& columns, std::byte* weights);
  /// Quantizes one K-block of dy, and overwrites `x`, whose rows are the tile's tokens.
  void (*quantize_gradient)(float* x, std::int64_t step, int tokens, int blocks,
                            GradientTile& tile);
  void (*gemm_backward)(const BackwardGemmArgs& args);
  /// Computes the squared norm of each of a panel's rows.
  void (*row_squares)(const PackedMatrix& matrix, std::int64_t panel, std::int64_t cols,
                      float* squares);
  /// Saves activations in 16 bits with non-temporal stores. `count` is a multiple of `panel_rows`,
  /// and `expand` may read them back in other such portions.
  void (*compress)(const float* x, std::int64_t count, DType dtype, std::byte* out);
  /// The inverse of `compress`. float16 stays in order, so any multiple of kHeadUnit will do for
  /// it.
  void (*expand)(const std::byte* compressed, std::int64_t count, DType dtype, float* out);
  void (*normalize_backward)(const float* x, const RowNorm& norm, const float* dy, float* dx);
  /// `epilogue.out` is the gradient of the result. `d_up` is used if there is an `up`.
  void (*epilogue_backward)(const Epilogue& epilogue, float* dy, float* d_up);
  /// Turns a tile's q · k into e, and adds the tile to `state`. Returns whether any correction
  /// differs from 1.
  bool (*tile_softmax)(const ScoreTile& tile, SoftmaxState& state);
  /// Turns e into probabilities, and their gradients into those of q · k. `tops` are those that
  /// `tile_softmax` left for this tile, and `state` has all tiles. A softcap needs q · k in `dots`.
  void (*tile_softmax_backward)(const ScoreTile& tile, const float* tops, const SoftmaxState& state,
                                const float* dots);
  /// Sets x = exp(x - top), and returns the sum.
  float (*exponentiate)(float* x, std::int64_t count, float top);
  LogitSums (*logit_sums)(const float* x, std::int64_t count, float top);
  void (*divergence)(const DivergenceRow& row);

  /// The maximum, or NaN if any value is NaN.
  float (*largest)(const float* x, std::int64_t count);
  /// Σ exp((x - top) * factor) over the values that are at least `least`.
  float (*sum_exp)(const float* x, std::int64_t count, float top, float factor, float least);
  /// The first index from `from` on whose value is at least `least`, or `count`.
  std::int64_t (*find_at_least)(const float* x, std::int64_t from, std::int64_t count, float least);
  /// Measures memory bandwidth: reads `count` floats, a multiple of 4096, and returns their sum.
  float (*stream)(const float* x, std::int64_t count);
  /// Measures peak int8 throughput: multiplies in registers, and returns the number of
  /// multiply-adds.
  std::int64_t (*peak_dots)(std::int64_t rounds);
};

const Kernels& avx2_kernels();
const Kernels& avx_vnni_kernels();
const Kernels& avx512_kernels();
const Kernels& avx512_vnni_kernels();
const Kernels& neon_dot_kernels();
/// These instruction sets only replace some kernels of avx512-vnni, or of neon-dot.
void add_avx512_bf16(Kernels& kernels);
void add_amx(Kernels& kernels);
void add_neon_i8mm(Kernels& kernels);

const Kernels& avx2_emulated_kernels();
const Kernels& avx_vnni_emulated_kernels();
/// This emulates both neon-dot and neon-i8mm.
const Kernels& neon_emulated_kernels();
const Kernels& avx512_emulated_kernels();
const Kernels& avx512_vnni_emulated_kernels();
void add_avx512_bf16_emulated(Kernels& kernels);
void add_amx_emulated(Kernels& kernels);

}  // namespace kbit::cpu
