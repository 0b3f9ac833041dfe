#include "model/searched_codes.h"

#include <bit>
#include <numeric>

#include "backend/cpu/calibration/error_feedback.h"
#include "base/interrupt.h"
#include "quant/search.h"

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
std::vector<float> guess_importance(WeightSource& source) {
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

void feed_errors_forward(const cpu::ErrorFeedback& feedback, const quant::FourBitMatrix& matrix,
                         std::int64_t first, std::span<float> rows) {
  const int shift = std::countr_zero(static_cast<unsigned>(matrix.block_size));
  std::vector<float> scales(rows.size() / matrix.cols);
  feedback.nudge(rows, [&](std::int64_t col, std::span<const float> values, float* rounded) {
    for (size_t row = 0; row < scales.size(); ++row)
      scales[row] = matrix.scales[(first + row * matrix.cols + col) >> shift];
    quant::round_to_codes(values, quant::code_book(matrix.storage), scales.data(), rounded);
  });
}

}  // namespace

void encode_by_search(const ModulePlan& module, WeightSource& source, ThreadPool& pool,
                      const cpu::ErrorFeedback* feedback, FourBitModule& result) {
  constexpr std::int64_t kPieceWeights = 1 << 15;
  quant::FourBitMatrix& matrix = result.matrix;
  matrix.storage = module.format.storage;
  const int block_size = matrix.block_size = module.format.block_size;
  matrix.reshape(source.rows(), source.cols());
  const quant::CodeBook& book = quant::code_book(matrix.storage);
  const bool is_calibrated = feedback != nullptr;
  const std::int64_t rows = divide_up(kPieceWeights, matrix.cols);
  const std::vector<float> guessed =
      is_calibrated ? std::vector<float>() : guess_importance(source);
  // Without data, nothing else protects the few huge weights that a model depends on.
  const auto importance = is_calibrated ? quant::Importance{feedback->importance()}
                                        : quant::Importance{.of_columns = guessed, .of_size = 5};

  for_each_piece(source, block_size, rows, pool, [&](std::int64_t first, std::span<float> piece) {
    quant::search_scales(piece, importance, book, block_size, &matrix.scales[first / block_size]);
  });
  result.nested.reset();
  if (module.nested)
    quant::unnest(result.nested.emplace(quant::nest(matrix.scales)), matrix.scales);
  for_each_piece(source, block_size, is_calibrated ? cpu::ErrorFeedback::kRows : rows, pool,
                 [&](std::int64_t first, std::span<float> piece) {
                   if (is_calibrated) feed_errors_forward(*feedback, matrix, first, piece);
                   quant::choose_codes(piece, book, block_size, &matrix.scales[first / block_size],
                                       &matrix.codes[first / 2]);
                 });
}

}  // namespace kbit
