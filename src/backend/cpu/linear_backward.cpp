// Products with a matrix's transpose, of which each thread holds only a panel at a time.
#include "backend/cpu/products.h"

namespace kbit::cpu {

InputForm gradient_form(const Matrix& matrix) {
  using Kind = InputForm::Kind;
  return {on_cpu(matrix).packed.layout <= kLastIntegerLayout ? Kind::blocks : Kind::floats,
          DType::float32, kGradientOutlierRatio};
}

void multiply_transposed(Machine& machine, const PreparedInput& dy, const Weights& weights,
                         const Tensor& dx, Into into) {
  constexpr std::int64_t kPanelRows = 128;
  constexpr std::int64_t kMostTokens = 192;
  const auto zone = machine.zone("products, backward");
  const Kernels& kernels = machine.kernels;
  const PackedMatrix& matrix = on_cpu(*weights.matrix).packed;
  const Activations& input = *dy.get();
  const bool rounds = input.form.kind == InputForm::Kind::blocks;

  const std::int64_t strip_rows = kernels.strip_rows;
  const std::int64_t strips = divide_up(dx.cols(), strip_rows);
  const std::int64_t threads = machine.pool.size();
  const std::int64_t runs =
      std::min(strips, round_up(divide_up(strips * strip_rows, kPanelRows), threads));
  const std::int64_t most_rows = divide_up(strips, runs) * strip_rows;
  const std::int64_t blocks = input.blocks;
  const std::int64_t panel_bytes = most_rows * blocks * (rounds ? kBlock + 4 : kBlock * 4);
  const std::int64_t step =
      round_up(divide_up(dx.rows(), divide_up(dx.rows(), kMostTokens)), input.tile_tokens);
  const Scratch<std::byte> panels(dx.backend(), threads * panel_bytes);
  const Scratch<float> tiles(dx.backend(), threads * step * most_rows);

  machine.pool.run(runs, [&](std::int64_t run, int thread) {
    const std::int64_t first = run * strips / runs * strip_rows;
    const auto count = static_cast<int>((run + 1) * strips / runs - run * strips / runs);
    const PackedMatrix panel{.layout = rounds ? Layout::transposed_bytes : Layout::float32,
                             .data = panels.at(thread * panel_bytes),
                             .blocks = static_cast<int>(blocks),
                             .scale_unit = 1,
                             .table_step = 1};
    kernels.transpose(matrix, weights.matrix->rows(), weights.gain.data<float>(), first, count,
                      panel);
    float* tile = tiles.at(thread * step * most_rows);
    for (std::int64_t token = 0; token < dx.rows(); token += step) {
      const auto tokens = static_cast<int>(std::min(step, dx.rows() - token));
      const std::int64_t next = token + step < dx.rows() ? token + step : 0;
      kernels.multiply({&panel, 0, count, &input, token, tokens, tile, next});
      for (std::int64_t t = 0; t < tokens; ++t) {
        float* out = dx.data<float>(token + t) + first;
        if (t + kRowsAhead < tokens)
          prefetch_floats(out + kRowsAhead * dx.cols(), count * strip_rows);
        kernels.scale_add(tile + t * count * strip_rows, 1, into == Into::add ? out : nullptr,
                          std::min(count * strip_rows, dx.cols() - first), out);
      }
    }
  });
}

void CpuBackend::linear_backward(const Tensor& dy, std::span<const Weights> group, const Tensor& dx,
                                 Into into) {
  if (dy.rows() == 0) return;
  std::int64_t column = 0;
  for (const Weights& weights : group) {
    const PreparedInput own(machine_, {dy, column, weights.matrix->rows()},
                            Slots::in_order(dy.rows(), machine_.kernels), nullptr,
                            gradient_form(*weights.matrix));
    multiply_transposed(machine_, own, weights, dx, column == 0 ? into : Into::add);
    column += weights.matrix->rows();
  }
}

Tensor CpuBackend::row_squares(const Matrix& matrix) {
  const std::int64_t strip_rows = machine_.kernels.strip_rows;
  const Tensor squares = allocate(DType::float32, 1, round_up(matrix.rows(), strip_rows));
  machine_.for_each(squares.cols() / strip_rows, matrix.cols(), [&](std::int64_t strip, int) {
    machine_.kernels.row_squares(on_cpu(matrix).packed, strip, matrix.cols(),
                                 squares.data<float>() + strip * strip_rows);
  });
  return squares.columns(0, matrix.rows());
}

}  // namespace kbit::cpu
