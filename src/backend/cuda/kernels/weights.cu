#include "backend/cuda/kernels/dequantize.h"
#include "backend/cuda/kernels/program.h"
#include "backend/cuda/kernels/weights.h"
#include "quant/four_bit.h"
#include "quant/scheme.h"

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

/// The power of two that takes `largest` to just under 2^14.
KBIT_DEVICE float float16_unit(float largest) {
  if (largest == 0 || !is_finite(largest)) return 1;
  const int exponent = static_cast<int>(as_word(largest) >> 23) - 13;
  return as_float(static_cast<std::uint32_t>(greater(exponent, 27)) << 23);
}

KBIT_DEVICE void quantize_and_pack(const QuantizeAndPack& a, Block<>& threads) {
  const PackedMatrix& matrix = a.matrix;
  const int row = a.first_row + block_index().x;
  const auto load = [&](int col) {
    return load_vec8(a.weights, block_index().x, col, matrix.cols);
  };
  const auto largest_of = [](const Vec8& weights) {
    float largest = 0;
    each([&](int i) { largest = Max()(largest, fabsf(weights[i])); });
    return largest;
  };
  float largest = 0;
  for_each_vec8(threads, matrix.cols,
                [&](int col) { largest = Max()(largest, largest_of(load(col))); });
  largest = threads.reduce(largest, Max());
  // A NaN reaches the results through the row scale, and a row of zeros has the least one.
  const float unit = is_finite(largest) ? float16_unit(fmaxf(largest, 1e-30F)) : NAN;
  if (thread_index() == 0) matrix.scales[row] = unit;

  for (int first = 0; first < matrix.cols; first += kBlockThreads * kVecSize) {
    const int col = first + thread_index() * kVecSize;
    const Vec8 weights = load(col);
    const float top =
        reduce_lanes<QuantizeAndPack::kGroupSize / kVecSize>(largest_of(weights), Max());
    if (col >= matrix.cols) continue;
    const float scale = rounded(top / unit / 127, DType::float16);
    std::uint64_t codes = 0;
    each([&](int i) {
      const float code = scale > 0 ? rintf(weights[i] / unit / scale) : 0;
      codes |= static_cast<std::uint64_t>(fminf(fmaxf(code, -127), 127) + matrix.zero_point)
               << 8 * i;
    });
    *reinterpret_cast<std::uint64_t*>(matrix.codes_at(row, col)) = codes;
    if (col % QuantizeAndPack::kGroupSize == 0)
      store_value(matrix.group_values(), 0, matrix.group_index(matrix.groups, row, col), scale);
  }
}

/// Stores the codes of the vector at that place, and adds their high bits to `high_bits`.
KBIT_DEVICE void pack_codes(const PackTiles& a, int row, int col, std::uint64_t& high_bits) {
  const PackedMatrix& matrix = a.matrix;
  const std::uint8_t* codes = a.codes + std::int64_t{row - a.first_row} * matrix.cols + col;
  const TilePlace place = matrix.place_of(row, col);
  std::uint64_t bytes = 0;
  std::uint32_t nibbles = 0;
  each([&](int i) {
    const std::uint64_t code = col + i < matrix.cols ? codes[i] : 0;
    const int bit = place.high_bit(code_bits(matrix.layout) % 4, i);
    bytes |= code << 8 * i;
    nibbles |= static_cast<std::uint32_t>(code & 15) << 4 * (i ^ 1);
    high_bits |= code >> 4 << (bit / 8 * 32 + i / 2 * 8 + bit % 8);
  });
  if (code_bits(matrix.layout) == 8) {
    *reinterpret_cast<std::uint64_t*>(matrix.codes_at(row, col)) = bytes;
  } else {
    *reinterpret_cast<std::uint32_t*>(matrix.codes_at(row, col)) = nibbles;
  }
}

/// Stores the scale and the offset of the group that starts at that place, if one does.
KBIT_DEVICE void pack_scales(const PackTiles& a, int row, int col) {
  const PackedMatrix& matrix = a.matrix;
  const std::int64_t first = (row - a.first_row) * a.stride;
  const std::int64_t group = first + col / a.group_size;
  const auto starts = [&](const GroupValues& values) { return col % (1 << values.shift) == 0; };
  const auto store = [&](float value, const float* steps, int distance) {
    const float stored = steps != nullptr ? steps[first + col / kSuperBlock] : value;
    if (starts(matrix.groups)) {
      store_value(matrix.group_values(), 0, matrix.group_index(matrix.groups, row, col) + distance,
                  stored / matrix.scales[row]);
    }
    if (steps == nullptr || !starts(matrix.multiples)) return;
    const float multiple = rintf(value / stored);
    auto* multiples = reinterpret_cast<std::int8_t*>(matrix.multiples.data);
    multiples[matrix.group_index(matrix.multiples, row, col) + distance] =
        static_cast<std::int8_t>(is_finite(multiple) ? multiple : 0);
  };
  store(a.scales[group], a.scale_steps, 0);
  // The source's codes have no zero point if they have offsets.
  if (matrix.has_offset)
    store(a.offsets[group] + matrix.zero_point * a.scales[group], a.offset_steps, kPanelRows);
}

KBIT_DEVICE void pack_tiles(const PackTiles& a) {
  const PackedMatrix& matrix = a.matrix;
  const auto tile = static_cast<int>(Warp::number());
  const int upper = a.first_row + tile / matrix.tiles * kPanelRows + lane_index() / 4;
  const int left = tile % matrix.tiles * kTileCols;
  const int end = a.first_row + a.rows;
  if (upper >= end) return;
  std::uint64_t high_bits = 0;
  for (int vector = 0; vector < 4; ++vector) {
    const int row = upper + vector % 2 * 8;
    const int col = left + matrix.column_of(lane_index(), vector / 2);
    if (row >= end || col >= matrix.cols) continue;
    pack_codes(a, row, col, high_bits);
    if (a.scales != nullptr) pack_scales(a, row, col);
  }
  for (int i = 0; i < code_bits(matrix.layout) % 4; ++i) {
    std::byte* words = matrix.high_bits_at(upper, left + matrix.column_of(lane_index(), 0));
    reinterpret_cast<std::uint32_t*>(words)[i] = static_cast<std::uint32_t>(high_bits >> 32 * i);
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
    if (matrix.order == nullptr) return store_aligned(band.to.at(row, col), band.to.dtype, weights);
    each([&](int i) { store_value(band.to, row, matrix.order[col + i], weights[i]); });
  });
}

// Each lane takes its own four vectors of a tile, and looks up their codes in other lanes.
KBIT_DEVICE void dequantize_codes(const Dequantize& a) {
  const Dequantize::Band& band = a.bands[block_index().y];
  const PackedMatrix& matrix = band.matrix;
  const auto tile = static_cast<unsigned>(Warp::number());
  const int top = static_cast<int>(tile / matrix.tiles) * kPanelRows;
  const int left = static_cast<int>(tile % matrix.tiles) * kTileCols;
  if (top >= band.rows) return;
  const int upper = band.first_row + top + lane_index() / 4;
  const Words codes =
      load_streamed(reinterpret_cast<const Words*>(matrix.tile_at(upper, left)) + lane_index());
  const auto* pairs = reinterpret_cast<const std::uint32_t*>(matrix.groups.data);
  const std::uint32_t pair = pairs[matrix.group_index(matrix.groups, upper, left) / 2];
  const float scales[2] = {unpack<Float16>(pair) * matrix.scales[upper],
                           unpack<Float16>(pair >> 16) * matrix.scales[upper + 8]};
  // A shuffle takes five bits for the lane, so both halves of the warp hold the table.
  const float value = matrix.book[lane_index() % 16];
  each<4>([&](int vector) {
    Vec8 weights;
    each([&](int i) {
      weights[i] =
          shuffle(value, static_cast<int>(codes[vector] >> 4 * (i ^ 1))) * scales[vector % 2];
    });
    const int row = top + vector % 2 * 8 + lane_index() / 4;
    const int col = left + vector / 2 * kHalfTileCols + lane_index() % 4 * kVecSize;
    if (row < band.rows) store_aligned(band.to.at(row, col), DType::bfloat16, weights);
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
  add_kernel<quantize_and_pack>(table);
  add_kernel<pack_tiles>(table);
  add_kernel<dequantize>(table);
  add_kernel<dequantize_codes>(table, Dequantize::kCodesToBfloat16);
  add_kernel<squared_row_norms>(table);
  add_kernel<prepare_activations, 1024>(table);
}

}  // namespace kbit::cuda
