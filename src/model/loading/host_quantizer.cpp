#include "model/loading/host_quantizer.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "backend/cpu/calibration/gptq.h"
#include "base/interrupt.h"
#include "quant/scale_search.h"
#include "quant/symmetric.h"

namespace kbit {
namespace {

/// The number of weights on which a dither is tried.
constexpr std::int64_t kDitherSample = 1 << 15;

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

/// A grid, and the number of consecutive weights that have one scale.
struct BlockFormat {
  Storage storage;
  int size;
};

BlockFormat block_format_of(const ModulePlan& module) {
  const bool is_per_row = module.storage == Storage::fp8;
  return {module.storage, is_per_row ? static_cast<int>(module.spec.cols) : module.block_size};
}

/// `first` is the number of the first weight of `rows`, and `scales` start with its block's.
void feed_errors_forward(const cpu::Gptq& feedback, BlockFormat format, const float* scales,
                         const quant::Dither& dither, std::int64_t first, std::span<float> rows) {
  const size_t cols = feedback.importance().size();
  std::vector<float> own(rows.size() / cols);
  std::vector<float> offsets = dither.offsets(0, own.size());
  feedback.compensate(rows, [&](std::int64_t col, std::span<const float> values, float* rounded) {
    for (size_t row = 0; row < own.size(); ++row) {
      const auto index = static_cast<int>(row * cols + col);
      own[row] = scales[index / format.size];
      if (!offsets.empty()) offsets[row] = dither.at(first + index);
    }
    quant::round_to_codes(values, format.storage, own.data(), rounded, offsets);
  });
}

std::int64_t rows_of_piece(const WeightSource& source, const cpu::Gptq* feedback = nullptr) {
  return feedback != nullptr ? cpu::Gptq::kRows : divide_up(1 << 15, source.cols());
}

/// Chooses the codes of a matrix whose scales are final.
void fill_codes(WeightSource& source, ThreadPool& pool, const cpu::Gptq* feedback,
                const quant::Dither& dither, quant::FourBitMatrix& matrix) {
  const std::int64_t rows = rows_of_piece(source, feedback);
  const int block_size = matrix.block_size;
  for_each_piece(source, block_size, rows, pool, [&](std::int64_t first, std::span<float> piece) {
    const float* scales = &matrix.scales[first / block_size];
    if (feedback != nullptr)
      feed_errors_forward(*feedback, {matrix.storage, block_size}, scales, dither, first, piece);
    quant::choose_codes(piece, quant::code_book(matrix.storage), block_size, scales,
                        &matrix.codes[first / 2], dither.offsets(first, piece.size()));
  });
}

/// Quantizes weights that start on a block boundary, and dequantizes them again.
void round_blocks(BlockFormat format, const float* scales, std::span<const float> offsets,
                  std::span<float> weights) {
  std::vector<float> own(weights.size());
  for (size_t first = 0; first < own.size(); first += format.size)
    std::fill_n(&own[first], std::min<size_t>(format.size, own.size() - first), *scales++);
  quant::round_to_codes(weights, format.storage, own.data(), weights.data(), offsets);
}

/// Writes the scales of whole rows and blocks, which start with weight number `first`.
using ScaleFinder = std::function<void(std::int64_t first, std::span<const float>, float* scales)>;

bool searches(const ModulePlan& module, const cpu::Gptq* feedback) {
  return module.method != QuantMethod::plain || feedback != nullptr;
}

/// Finds the scales of the module's method, as they are before any double quantization.
ScaleFinder scale_finder(const ModulePlan& module, WeightSource& source,
                         const cpu::Gptq* feedback) {
  const bool is_search = searches(module, feedback);
  const std::vector<float> estimated =
      is_search && feedback == nullptr ? estimate_importance(source) : std::vector<float>();
  return [=, &module](std::int64_t, std::span<const float> rows, float* scales) {
    const auto [storage, size] = block_format_of(module);
    if (feedback != nullptr) {
      quant::search_scales(rows, {feedback->importance()}, storage, size, scales);
    } else if (is_search) {
      // Without data, nothing else protects the few huge weights that a model depends on.
      quant::search_scales(rows, {.of_columns = estimated, .of_size = 5}, storage, size, scales);
    } else if (module.has_merged_update) {
      quant::fit_scales(rows, storage, size, scales);
    } else {
      quant::absmax_scales(rows, storage, size, scales);
    }
    if (is_symmetric(storage)) quant::round_scales({scales, rows.size() / size}, module.dtype);
  };
}

quant::Dither dither_under(const ScaleFinder& find_scales, BlockFormat format,
                           WeightSource& source) {
  const auto choose =
      is_symmetric(format.storage) ? quant::choose_unbiased_dither : quant::choose_dither;
  return choose(sample_of(source, source.rows_per_whole_blocks(format.size), kDitherSample),
                [&](std::int64_t first, std::span<float> rows, const quant::Dither& tried) {
                  std::vector<float> scales(divide_up(std::ssize(rows), format.size));
                  find_scales(first, rows, scales.data());
                  round_blocks(format, scales.data(), tried.offsets(first, rows.size()), rows);
                });
}

/// Quantizes to W4A16 or FP8 in one pass, since no scale depends on another row.
SharedQuantized fill_symmetric(const ModulePlan& module, WeightSource& source, ThreadPool& pool,
                               const ScaleFinder& find_scales, const cpu::Gptq* feedback,
                               const quant::Dither& dither) {
  const BlockFormat format = block_format_of(module);
  const std::int64_t cols = source.cols();
  quant::QuantizedRows result;
  result.reshape(scheme_of(format.storage, format.size, cols), source.rows(), cols);
  for_each_piece(source, format.size, rows_of_piece(source, feedback), pool,
                 [&](std::int64_t first, std::span<float> piece) {
                   // Without offsets, the codes of consecutive rows lie together, as do the scales.
                   const quant::QuantizedRow out = result[first / cols];
                   find_scales(first, piece, out.scales);
                   if (feedback != nullptr)
                     feed_errors_forward(*feedback, format, out.scales, dither, first, piece);
                   quant::choose_symmetric_codes(piece, format.storage, format.size, out.scales,
                                                 out.codes, dither.offsets(first, piece.size()));
                 });
  return std::make_shared<quant::QuantizedMatrix>(std::move(result));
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
  return quant::choose_dither(sample_of(source, row_unit, kDitherSample), round_trip);
}

std::vector<float> snapped_to_grid(std::span<const float> weights, const Quantization& format) {
  const float one = 1;
  std::vector<float> scales(weights.size() / format.block_size);
  if (format.method == QuantMethod::plain) {
    quant::fit_scales(weights, format.storage, format.block_size, scales.data());
  } else {
    quant::search_scales(weights, {.of_columns = {&one, 1}}, format.storage, format.block_size,
                         scales.data());
  }
  std::vector<float> snapped(weights.begin(), weights.end());
  round_blocks({format.storage, format.block_size}, scales.data(), {}, snapped);
  return snapped;
}

bool quantize_on_host(const ModulePlan& module, WeightSource& source, ThreadPool& pool,
                      const cpu::Gptq* feedback, FourBitModule& result) {
  const BlockFormat format = block_format_of(module);
  const ScaleFinder find_scales = scale_finder(module, source, feedback);
  const quant::Dither dither =
      module.has_merged_update ? dither_under(find_scales, format, source) : quant::Dither();
  if (!searches(module, feedback) && dither.amplitude == 0) return false;

  quant::FourBitMatrix& matrix = result.matrix;
  matrix.storage = format.storage;
  matrix.block_size = format.size;
  matrix.reshape(source.rows(), source.cols());
  for_each_piece(source, format.size, rows_of_piece(source), pool,
                 [&](std::int64_t first, std::span<float> piece) {
                   find_scales(first, piece, &matrix.scales[first / format.size]);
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

SharedQuantized quantize_symmetric(const ModulePlan& module, WeightSource& source, ThreadPool& pool,
                                   const cpu::Gptq* feedback) {
  const ScaleFinder find_scales = scale_finder(module, source, feedback);
  const quant::Dither dither = module.has_merged_update
                                   ? dither_under(find_scales, block_format_of(module), source)
                                   : quant::Dither();
  return fill_symmetric(module, source, pool, find_scales, feedback, dither);
}

SharedQuantized quantize_with_scales_of(const quant::QuantizedSource& base,
                                        const ModulePlan& module, WeightSource& source,
                                        ThreadPool& pool) {
  const ScaleFinder find_scales = [&](std::int64_t first, std::span<const float> rows,
                                      float* scales) {
    quant::QuantizedRows own;
    base.read({first / base.cols(), std::ssize(rows) / base.cols()}, own);
    const std::span all(scales, own.rows() * base.scheme().groups(base.cols()));
    std::copy_n(own[0].scales, all.size(), scales);
    quant::round_scales(all, module.dtype);
  };
  const quant::Dither dither = dither_under(find_scales, block_format_of(module), source);
  if (dither.amplitude < 1) return nullptr;
  return fill_symmetric(module, source, pool, find_scales, nullptr, dither);
}

bool quantize_with_scales_of(const FourBitModule& base, WeightSource& source, ThreadPool& pool,
                             FourBitModule& result) {
  const quant::FourBitMatrix& grid = base.matrix;
  const quant::Dither dither = choose_dither(
      source, source.rows_per_whole_blocks(grid.block_size),
      [&](std::int64_t first, std::span<float> rows, const quant::Dither& tried) {
        round_blocks({grid.storage, grid.block_size}, &grid.scales[first / grid.block_size],
                     tried.offsets(first, rows.size()), rows);
      });
  if (dither.amplitude < 1) return false;
  result = base;
  fill_codes(source, pool, nullptr, dither, result.matrix);
  return true;
}

}  // namespace kbit
