// GEMM, forward and backward: weights are dequantized into a panel, which cuBLASLt multiplies by.
#include <algorithm>
#include <cmath>

#include "backend/cuda/matmul.h"

namespace kbit::cuda {
namespace {

/// Rows of a group's weights as a plain matrix, from the group's row `first_row` on.
struct Panel {
  Rows weights;
  std::int64_t first_row;
  std::int64_t rows;
  /// The power of two that the weights have been divided by.
  float unit;
};

/// Calls `visit(panel)` for each panel of a group whose matrices all have this arithmetic.
template <class Visitor>
void for_each_panel(CudaBackend& gpu, std::span<const Weights> group, const Arithmetic& arithmetic,
                    const Visitor& visit) {
  float largest = 0;
  std::int64_t total_rows = 0;
  for (const Weights& weights : group) {
    largest = std::max(largest, on_gpu(*weights.matrix).largest);
    total_rows += weights.matrix->rows();
  }
  const bool is_scaled = arithmetic.is_scaled && std::isnormal(largest);
  const float unit = is_scaled ? std::ldexp(1.0F, std::max(-100, std::ilogb(largest) - 8)) : 1;
  const std::int64_t cols = round_up(group[0].matrix->cols(), kTileCols);
  const std::int64_t max_rows = round_up(kPanelWeights / cols + 1, kTileCols);

  Tensor memory;
  Dequantize dequantize{.factor = 1 / unit};
  int bands = 0;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  const auto finish_panel = [&] {
    if (bands == 0) return;
    run_dequantize(gpu, dequantize, std::exchange(bands, 0));
    visit(Panel{rows_of(memory), first_row, rows, unit});
    first_row += std::exchange(rows, 0);
  };
  for (const Weights& weights : group) {
    const PackedMatrix& matrix = on_gpu(*weights.matrix).packed;
    if (matrix.layout == Layout::dense && matrix.dtype == arithmetic.type) {
      finish_panel();
      visit(Panel{matrix.as_rows(), first_row, matrix.rows, 1});
      first_row += matrix.rows;
      continue;
    }
    if (!memory) memory = gpu.temporary(arithmetic.type, std::min(max_rows, total_rows), cols);
    for (std::int64_t row = 0; row < matrix.rows; row += max_rows) {
      const std::int64_t count = std::min(max_rows, matrix.rows - row);
      if (rows + count > memory.rows() || bands == kMaxParts) finish_panel();
      dequantize.bands[bands++] = {matrix, narrow(row), narrow(count),
                                   rows_of(memory).from(rows, 0)};
      rows += count;
    }
  }
  finish_panel();
}

/// Calls `visit(run, first_row, rows, arithmetic)` for each run of matrices with the same
/// arithmetic.
template <class Visitor>
void for_each_run(std::span<const Weights> group, const Properties& device,
                  Arithmetic (*arithmetic_of)(const MatrixFormat&, const Properties&),
                  const Visitor& visit) {
  for (std::int64_t first_row = 0; !group.empty();) {
    const Arithmetic arithmetic = arithmetic_of(group[0].matrix->format(), device);
    size_t count = 0;
    std::int64_t rows = 0;
    while (count < group.size() &&
           arithmetic_of(group[count].matrix->format(), device) == arithmetic) {
      rows += group[count++].matrix->rows();
    }
    visit(group.first(count), first_row, rows, arithmetic);
    first_row += rows;
    group = group.subspan(count);
  }
}

Rows columns_from(const Tensor& tensor, std::int64_t col) {
  return tensor ? rows_of(tensor).from(0, col) : Rows();
}

}  // namespace

void run_dequantize(CudaBackend& gpu, const Dequantize& dequantize, int count) {
  std::int64_t tiles = 0;
  bool is_simple = dequantize.factor == 1;
  for (const auto& [matrix, first_row, rows, to] : std::span(dequantize.bands, count)) {
    tiles = std::max(tiles, divide_up(rows, kPanelRows) * matrix.tiles);
    is_simple = is_simple && matrix.layout == Layout::codes && matrix.dtype == DType::float16 &&
                matrix.order == nullptr && matrix.cols % kTileCols == 0 &&
                to.dtype == DType::bfloat16;
  }
  gpu.stream().launch(dequantize, {warps_for(tiles).x, count},
                      is_simple ? Dequantize::kCodesToBfloat16 : 0);
}

void dequantize_and_gemm(CudaBackend& gpu, const Tensor& x, const Norm* norm,
                         std::span<const Weights> group, const Tensor& y, const Tensor& plus) {
  const auto multiply_run = [&](std::span<const Weights> run, std::int64_t first, std::int64_t rows,
                                const Arithmetic& arithmetic) {
    const Operand operand = make_operand(gpu, x, norm, arithmetic);
    for_each_panel(gpu, run, arithmetic, [&](const Panel& panel) {
      const std::int64_t col = first + panel.first_row;
      gpu.stream().multiply({.a = rows_of(operand.values),
                             .b = panel.weights,
                             .result = columns_from(y, col),
                             .plus = operand.token_scales ? Rows() : columns_from(plus, col),
                             .m = x.rows(),
                             .n = panel.rows,
                             .k = operand.values.cols(),
                             .factor = panel.unit,
                             .b_transposed = true});
    });
    if (!operand.token_scales) return;
    gpu.combine({.from = columns_from(y, first),
                 .to = columns_from(y, first),
                 .rows = narrow(x.rows()),
                 .cols = narrow(rows),
                 .row_factors = operand.token_scales.data<float>(),
                 .plus = columns_from(plus, first)});
  };
  for_each_run(group, gpu.properties(), forward_arithmetic, multiply_run);
}

void CudaBackend::linear_backward(const Tensor& dy, std::span<const Weights> group,
                                  const Tensor& dx, Into into) {
  const int tokens = narrow(dy.rows());
  const auto multiply_run = [&](std::span<const Weights> run, std::int64_t first, std::int64_t rows,
                                const Arithmetic& arithmetic) {
    Tensor own = dy;
    if (rows != dy.cols() || std::ranges::any_of(run, [](auto& w) { return bool(w.gain); })) {
      own = temporary(DType::float32, tokens, rows);
      std::int64_t col = 0;
      for (const auto& [matrix, bias, gain] : run) {
        combine({.from = columns_from(dy, first + col),
                 .to = columns_from(own, col),
                 .rows = tokens,
                 .cols = narrow(matrix->rows()),
                 .times = repeated(gain)});
        col += matrix->rows();
      }
    }
    const Operand operand = arithmetic.type == DType::float32
                                ? Operand{own}
                                : make_operand(*this, own, nullptr, arithmetic);
    const bool adds = std::exchange(into, Into::add) == Into::add;
    const Tensor sums = operand.token_scales ? temporary(DType::float32, tokens, dx.cols()) : dx;
    for_each_panel(*this, run, arithmetic, [&](const Panel& panel) {
      const bool has_sums = panel.first_row > 0 || (adds && !operand.token_scales);
      stream_->multiply({.a = columns_from(operand.values, panel.first_row),
                         .b = panel.weights,
                         .result = rows_of(sums),
                         .plus = has_sums ? rows_of(sums) : Rows(),
                         .m = tokens,
                         .n = dx.cols(),
                         .k = panel.rows,
                         .factor = panel.unit});
    });
    if (!operand.token_scales) return;
    combine({.from = rows_of(sums),
             .to = rows_of(dx),
             .rows = tokens,
             .cols = narrow(dx.cols()),
             .row_factors = operand.token_scales.data<float>(),
             .plus = adds ? rows_of(dx) : Rows()});
  };
  for_each_run(group, properties(), backward_arithmetic, multiply_run);
}

std::uint64_t CudaBackend::scratch_bytes(const MatrixFormat& format) const {
  const DType type = forward_arithmetic(format, properties()).type;
  const bool is_ready = !format.is_quantized() && (format.dtype == type || format.may_quantize);
  // A gate projection is dequantized with its up projection, and LoRA needs all their rows at once.
  const std::int64_t weights = 2 * format.rows * (format.cols + kTileCols);
  const std::int64_t most = type == DType::bfloat16 && !is_ready ? weights : kPanelWeights;
  return std::min(weights, most) * float_bytes(type);
}

}  // namespace kbit::cuda
