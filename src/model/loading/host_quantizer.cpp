#include "model/loading/host_quantizer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "backend/cpu/calibration/gptq.h"
#include "base/interrupt.h"
#include "quant/scale_search.h"

namespace kbit {
namespace {

/// Calls `visit(first_weight, rows)` on the pool's threads, for pieces of whole rows and blocks.
template <class Visitor>
void for_each_piece(WeightSource& source, int block_size, std::int64_t least_rows, ThreadPool& pool,
                    const Visitor& visit) {
  const std::int64_t cols = source.cols();
  const std::int64_t rows = round_up(least_rows, source.rows_per_whole_blocks(block_size));
  std::vector<float> scratch(pool.size() * std::min(rows, source.rows()) * cols);
  source.for_each_band(rows * pool.size(), [&](std::int64_t first, const HostMatrix& band) {
    check_interrupt();
    pool.run(divide_up(band.rows, rows), [&](std::int64_t piece, int thread) {
      const std::span own(&scratch[thread * (scratch.size() / pool.size())],
                          std::min(rows, band.rows - piece * rows) * cols);
      convert(band.row(piece * rows), band.dtype, own.data(), DType::float32, own.size());
      visit((first + piece * rows) * cols, own);
    });
  });
}

/// Training keeps weights small where inputs are large, so a column of small weights matters most.
std::vector<float> estimate_importance(WeightSource& source) {
  constexpr std::int64_t kRuns = 8;
  constexpr std::int64_t kRunRows = 32;
  std::vector<double> squares(source.cols());
  std::vector<float> row(source.cols());
  const std::int64_t step = std::max(kRunRows, divide_up(source.rows(), kRuns));
  for (std::int64_t first = 0; first < source.rows(); first += step) {
    const HostMatrix band = source.read(first, std::min(kRunRows, source.rows() - first));
    for (std::int64_t i = 0; i < band.rows; ++i) {
      convert(band.row(i), band.dtype, row.data(), DType::float32, row.size());
      for (size_t col = 0; col < row.size(); ++col) squares[col] += double{row[col]} * row[col];
    }
  }
  const double mean = std::accumulate(squares.begin(), squares.end(), 0.0) / squares.size();
  for (size_t col = 0; col < row.size(); ++col)
    row[col] = mean > 0 ? static_cast<float>(mean / (squares[col] + mean / 50)) : 1;
  return row;
}

void feed_errors_forward(const cpu::Gptq& feedback, const quant::FourBitMatrix& matrix,
                         const quant::Dither& dither, std::int64_t first, std::span<float> rows) {
  const int shift = std::countr_zero(static_cast<unsigned>(matrix.block_size));
  std::vector<float> scales(rows.size() / matrix.cols);
  std::vector<float> offsets = dither.offsets(0, scales.size());
  feedback.compensate(rows, [&](std::int64_t col, std::span<const float> values, float* rounded) {
    for (size_t row = 0; row < scales.size(); ++row) {
      const std::int64_t index = first + row * matrix.cols + col;
      scales[row] = matrix.scales[index >> shift];
      if (!offsets.empty()) offsets[row] = dither.at(index);
    }
    quant::round_to_codes(values, quant::code_book(matrix.storage), scales.data(), rounded,
                          offsets);
  });
}

std::int64_t rows_of_piece(const WeightSource& source) {
  return divide_up(1 << 15, source.cols());
}

/// Chooses the codes of a matrix whose scales are final.
void fill_codes(WeightSource& source, ThreadPool& pool, const cpu::Gptq* feedback,
                const quant::Dither& dither, quant::FourBitMatrix& matrix) {
  const std::int64_t rows = feedback != nullptr ? cpu::Gptq::kRows : rows_of_piece(source);
  const int block_size = matrix.block_size;
  for_each_piece(source, block_size, rows, pool, [&](std::int64_t first, std::span<float> piece) {
    if (feedback != nullptr) feed_errors_forward(*feedback, matrix, dither, first, piece);
    quant::choose_codes(piece, quant::code_book(matrix.storage), block_size,
                        &matrix.scales[first / block_size], &matrix.codes[first / 2],
                        dither.offsets(first, piece.size()));
  });
}

void four_bit_round_trip(Storage storage, int block_size, const float* scales,
                         std::span<const float> offsets, std::span<float> weights) {
  std::vector<std::uint8_t> codes((weights.size() + 1) / 2);
  quant::choose_codes(weights, quant::code_book(storage), block_size, scales, codes.data(),
                      offsets);
  quant::dequantize({storage, block_size, codes.data(), scales}, 0, weights);
}

/// Replaces the row's values by their int8 codes, and returns its scale.
float round_int8_row(std::span<float> row, const quant::Dither& dither, std::int64_t first) {
  float scale = 0;
  for (const float x : row) scale = std::isnan(x) ? x : std::max(scale, std::fabs(x));
  const float factor = std::isnormal(scale) ? 127 / scale : 0;
  for (float& x : row) x = factor != 0 ? std::nearbyint(x * factor + dither.at(first++)) : 0;
  return scale;
}

}  // namespace

std::vector<quant::SampleRun> sample_of(WeightSource& source, std::int64_t row_unit,
                                        std::int64_t weights) {
  constexpr std::int64_t kRuns = 8;
  const std::int64_t rows = round_up(divide_up(weights / kRuns, source.cols()), row_unit);
  const std::int64_t step = round_up(std::max(rows, divide_up(source.rows(), kRuns)), row_unit);
  std::vector<quant::SampleRun> sample;
  for (std::int64_t first = 0; first < source.rows(); first += step) {
    RowRange run(source, first, std::min(rows, source.rows() - first));
    sample.push_back({first * source.cols(), read_all(run)});
  }
  return sample;
}

quant::Dither choose_dither(WeightSource& source, std::int64_t row_unit,
                            const quant::RoundTrip& round_trip) {
  return quant::choose_dither(sample_of(source, row_unit, 1 << 15), round_trip);
}

std::vector<float> snapped_to_grid(std::span<const float> weights, const Quantization& format) {
  const quant::CodeBook& book = quant::code_book(format.storage);
  const float one = 1;
  std::vector<float> scales(weights.size() / format.block_size);
  if (format.method == QuantMethod::plain) {
    quant::fit_scales(weights, book, format.block_size, scales.data());
  } else {
    quant::search_scales(weights, {.of_columns = {&one, 1}}, book, format.block_size,
                         scales.data());
  }
  std::vector<float> snapped(weights.begin(), weights.end());
  four_bit_round_trip(format.storage, format.block_size, scales.data(), {}, snapped);
  return snapped;
}

bool quantize_on_host(const ModulePlan& module, WeightSource& source, ThreadPool& pool,
                      const cpu::Gptq* feedback, FourBitModule& result) {
  const Storage storage = module.storage;
  const int block_size = module.block_size;
  const quant::CodeBook& book = quant::code_book(storage);
  const bool is_calibrated = feedback != nullptr;
  const bool is_plain = module.method == QuantMethod::plain && !is_calibrated;
  const std::vector<float> estimated =
      is_calibrated || is_plain ? std::vector<float>() : estimate_importance(source);
  // Without data, nothing else protects the few huge weights that a model depends on.
  const auto importance = is_calibrated ? quant::Importance{feedback->importance()}
                                        : quant::Importance{.of_columns = estimated, .of_size = 5};
  const auto find_scales = [&](std::span<const float> rows, float* scales) {
    is_plain ? quant::fit_scales(rows, book, block_size, scales)
             : quant::search_scales(rows, importance, book, block_size, scales);
  };

  quant::Dither dither;
  if (module.has_merged_update) {
    dither =
        choose_dither(source, source.rows_per_whole_blocks(block_size),
                      [&](std::int64_t first, std::span<float> rows, const quant::Dither& tried) {
                        std::vector<float> scales(divide_up(std::ssize(rows), block_size));
                        find_scales(rows, scales.data());
                        four_bit_round_trip(storage, block_size, scales.data(),
                                            tried.offsets(first, rows.size()), rows);
                      });
  }
  if (is_plain && dither.amplitude == 0) return false;

  quant::FourBitMatrix& matrix = result.matrix;
  matrix.storage = storage;
  matrix.block_size = block_size;
  matrix.reshape(source.rows(), source.cols());
  for_each_piece(source, block_size, rows_of_piece(source), pool,
                 [&](std::int64_t first, std::span<float> piece) {
                   find_scales(piece, &matrix.scales[first / block_size]);
                 });
  result.nested.reset();
  if (module.nested)
    quant::dequantize_scales(result.nested.emplace(quant::double_quantize(matrix.scales)),
                             matrix.scales);
  fill_codes(source, pool, feedback, dither, matrix);
  return true;
}

bool quantize_on_host(WeightSource& source, ThreadPool& pool, quant::Int8Matrix& result) {
  const std::int64_t cols = source.cols();
  const quant::Dither dither = choose_dither(
      source, 1, [&](std::int64_t first, std::span<float> rows, const quant::Dither& tried) {
        for (; !rows.empty(); rows = rows.subspan(cols), first += cols) {
          const float step = round_int8_row(rows.first(cols), tried, first) / 127;
          for (float& value : rows.first(cols)) value *= step;
        }
      });
  if (dither.amplitude == 0) return false;
  result.reshape(source.rows(), cols);
  for_each_piece(source, 1, rows_of_piece(source), pool,
                 [&](std::int64_t first, std::span<float> rows) {
                   for (; !rows.empty(); rows = rows.subspan(cols), first += cols) {
                     result.scales[first / cols] = round_int8_row(rows.first(cols), dither, first);
                     std::ranges::transform(rows.first(cols), &result.codes[first],
                                            [](float x) { return static_cast<std::int8_t>(x); });
                   }
                 });
  return true;
}

bool quantize_with_scales_of(const FourBitModule& base, WeightSource& source, ThreadPool& pool,
                             FourBitModule& result) {
  const quant::FourBitMatrix& grid = base.matrix;
  const quant::Dither dither = choose_dither(
      source, source.rows_per_whole_blocks(grid.block_size),
      [&](std::int64_t first, std::span<float> rows, const quant::Dither& tried) {
        four_bit_round_trip(grid.storage, grid.block_size, &grid.scales[first / grid.block_size],
                            tried.offsets(first, rows.size()), rows);
      });
  if (dither.amplitude < 1) return false;
  result = base;
  fill_codes(source, pool, nullptr, dither, result.matrix);
  return true;
}

}  // namespace kbit
