#include "backend/cuda/kernels/dequantize.h"
#include "backend/cuda/kernels/program.h"
#include "backend/cuda/kernels/weights.h"
#include "quant/four_bit.h"

namespace kbit::cuda {
namespace {

KBIT_DEVICE bool is_short_block(const FindBlockScales& a, int block) {
  return (block + 1) * a.block_size > a.count;
}

KBIT_DEVICE float block_divisor(float largest) {
  return Max()(largest, quant::kMinScale);
}

KBIT_DEVICE void find_block_scales(const FindBlockScales& a) {
  const auto block = static_cast<int>(Warp::number());
  const int first = block * a.block_size;
  if (first >= a.count) return;
  float largest = 0;
  for (int i = first + lane_index(); i < lesser(first + a.block_size, a.count); i += kWarpLanes)
    largest = Max()(largest, fabsf(load_value(a.weights, 0, i)));
  largest = Warp::reduce(largest, Max());
  if (lane_index() == 0)
    a.scales[block] = is_short_block(a, block) ? block_divisor(largest) : largest;
}

KBIT_DEVICE void quantize_blocks(const QuantizeBlocks& a) {
  const Cell at = own_vec8(a.blocks.count);
  if (at.row > 0) return;
  const int block = at.col / a.blocks.block_size;
  const float divisor = block_divisor(a.blocks.scales[block]);
  const bool is_short = is_short_block(a.blocks, block);
  const Vec8 weights = load_vec8(a.blocks.weights, 0, at.col, a.blocks.count);
  std::uint32_t codes = 0;
  each([&](int i) {
    const float x = is_short ? weights[i] / divisor : weights[i] * (1 / divisor);
    std::uint32_t code = a.book.ranked[0];
    each<15>(
        [&](int rank) { code = x > a.book.thresholds[rank] ? a.book.ranked[rank + 1] : code; });
    codes |= code << 4 * (i ^ 1);
  });
  a.codes[at.col / kVecSize] = codes;
}

KBIT_DEVICE void quantize_rows(const QuantizeRows& a, Block<>& threads) {
  const int row = block_index().x;
  const Int8Row quantizer(threads, a.weights, row, a.cols, 0);
  if (thread_index() == 0) a.scales[row] = quantizer.scale();
  for (int col = thread_index(); col < a.cols; col += kBlockThreads) {
    a.codes[std::int64_t{row} * a.cols + col] =
        static_cast<std::int8_t>(quantizer.code(load_value(a.weights, row, col)));
  }
}

KBIT_DEVICE void pack_tiles(const PackTiles& a) {
  const PackedMatrix& matrix = a.matrix;
  const Cell at = own_vec8(matrix.tiles * kTileCols);
  constexpr int kPairRows = 2 * kPanelRows;
  if (at.row >= (matrix.rows + kPairRows - 1) / kPairRows * kPairRows) return;
  const bool exists = at.row < matrix.rows && at.col < a.cols;
  const std::int64_t first = std::int64_t{at.row} * a.cols + at.col;
  const std::int64_t index = matrix.vec8_index(at.row, at.col);
  if (matrix.layout == Layout::int8) {
    std::uint64_t codes = 0;
    each([&](int i) {
      if (exists && at.col + i < a.cols)
        codes |= static_cast<std::uint64_t>(a.codes[first + i]) << 8 * i;
    });
    reinterpret_cast<std::uint64_t*>(matrix.data)[index] = codes;
    if (at.col == 0) matrix.scales[at.row] = exists ? a.scales[at.row] : 0;
    return;
  }
  reinterpret_cast<std::uint32_t*>(matrix.data)[index] =
      exists ? reinterpret_cast<const std::uint32_t*>(a.codes)[first / kVecSize] : 0;
  if (at.col % (matrix.layout == Layout::split_codes ? kHalfTileCols : kTileCols) == 0) {
    matrix.scales[matrix.scale_index(at.row, at.col)] =
        exists ? a.scales[(first + a.block_offset) / a.block_size] : 0;
  }
}

KBIT_DEVICE void dequantize(const Dequantize& a) {
  const Dequantize::Band& band = a.bands[block_index().y];
  const PackedMatrix& matrix = band.matrix;
  const auto tile = static_cast<unsigned>(Warp::number());
  // Each eight lanes write a whole cache line of 16-bit values.
  const int top = static_cast<int>(tile / matrix.tiles) * kPanelRows + lane_index() / 8;
  const int col = static_cast<int>(tile % matrix.tiles) * kTileCols + lane_index() % 8 * kVecSize;
  const bool rounds = band.to.dtype == DType::float32 && matrix.rounding != DType::float32;
  each<4>([&](int step) {
    const int row = top + 4 * step;
    if (row >= band.rows) return;
    Vec8 weights = load_weights(matrix, band.first_row + row, col);
    each([&](int i) { weights[i] *= a.factor; });
    if (rounds) each([&](int i) { weights[i] = rounded(weights[i], matrix.rounding); });
    store_aligned(band.to.at(row, col), band.to.dtype, weights);
  });
}

KBIT_DEVICE void squared_row_norms(const SquaredRowNorms& a) {
  const auto row = static_cast<int>(Warp::number());
  if (row >= a.matrix.rows) return;
  float sum = 0;
  for_each_vec8(Warp(), a.matrix.tiles * kTileCols, [&](int col) {
    const Vec8 weights = load_weights(a.matrix, row, col);
    each([&](int i) { sum += weights[i] * weights[i]; });
  });
  sum = Warp::reduce(sum, Sum());
  if (lane_index() == 0) a.squares[row] = sum;
}

/// The power of two that takes `largest` to just under 2^14.
KBIT_DEVICE float float16_unit(float largest) {
  if (largest == 0 || !is_finite(largest)) return 1;
  const int exponent = static_cast<int>(as_word(largest) >> 23) - 13;
  return as_float(static_cast<std::uint32_t>(greater(exponent, 27)) << 23);
}

KBIT_DEVICE void prepare_activations(const PrepareActivations& a, Block<1024>& threads) {
  const int row = block_index().x;
  const Int8Row int8 =
      a.is_llm_int8 ? Int8Row(threads, a.x, row, a.cols, a.outlier_threshold) : Int8Row();
  float scale = 1;
  if (a.token_scales != nullptr) {
    float largest = 0;
    for_each_vec8(threads, a.cols, [&](int col) {
      const Vec8 x = load_vec8(a.x, row, col, a.cols);
      each([&](int i) { largest = Max()(largest, fabsf(x[i])); });
    });
    const float step = int8.step() != 0 ? int8.step() : 1;
    scale = step * float16_unit(threads.reduce(largest, Max()) / step);
    if (thread_index() == 0) a.token_scales[row] = scale;
  }
  const float inverse = 1 / scale;
  for_each_vec8(threads, a.cols + a.padding, [&](int col) {
    Vec8 x = load_vec8(a.x, row, col, a.cols);
    each([&](int i) { x[i] = (a.is_llm_int8 ? int8.seen(x[i]) : x[i]) * inverse; });
    store_vec8(a.to, row, col, a.cols + a.padding, x);
  });
}

}  // namespace

void add_weight_kernels(KernelTable& table) {
  add_kernel<find_block_scales>(table);
  add_kernel<quantize_blocks>(table);
  add_kernel<quantize_rows>(table);
  add_kernel<pack_tiles>(table);
  add_kernel<dequantize>(table);
  add_kernel<squared_row_norms>(table);
  add_kernel<prepare_activations, 1024>(table);
}

}  // namespace kbit::cuda
