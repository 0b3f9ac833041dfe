#include "backend/cpu/calibration/hessian.h"

#include "base/interrupt.h"

namespace kbit::cpu {

Hessian::Hessian(std::int64_t cols)
    : cols_(cols),
      step_(padded_stride(cols)),
      memory_(std::make_shared<Pages>(bytes_for(cols), Pages::Size::huge)) {}

std::uint64_t Hessian::bytes_for(std::int64_t cols) {
  return cols * padded_stride(cols) * sizeof(float);
}

void Hessian::add(CpuBackend& backend, const Tensor& x) {
  if (x.rows() == 0) return;
  add_outer_products(backend, {x.data<float>(), x.cols()}, x.rows(), 0, 1);
  tokens_ += x.rows();
}

void Hessian::add_outer_products(CpuBackend& backend, Strided x, std::int64_t count,
                                 std::int64_t first, float factor) const {
  // A tile of the sums stays in the L2 cache.
  constexpr std::int64_t kTile = 192;
  check_interrupt();
  Machine& machine = backend.machine();
  const std::int64_t tiles = divide_up(cols_ - first, kTile);
  const std::int64_t across = padded_stride(count);
  const Scratch<float> transposed(backend, machine.pool.size() * kTile * across);
  // Long and short rows of tiles alternate, so that the threads get equal work.
  machine.pool.run(tiles, [&](std::int64_t task, int thread) {
    const std::int64_t top = first + (task % 2 == 0 ? task / 2 : tiles - 1 - task / 2) * kTile;
    const std::int64_t rows = std::min(kTile, cols_ - top);
    float* own = transposed.at(thread * kTile * across);
    for_each_in_tiles(count, rows, [&](std::int64_t token, std::int64_t col) {
      own[col * across + token] = x.data[token * x.row_step + top + col];
    });
    for (std::int64_t left = top; left < cols_; left += kTile) {
      machine.kernels.float_gemm({.a = {own, across},
                                  .b = {x.data + left, x.row_step},
                                  .c = row(top) + left,
                                  .c_row_step = step_,
                                  .rows = rows,
                                  .cols = std::min(kTile, cols_ - left),
                                  .depth = count,
                                  .factor = factor,
                                  .adds = true});
    }
  });
}

}  // namespace kbit::cpu
