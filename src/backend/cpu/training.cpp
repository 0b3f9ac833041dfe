// The unfused operations of training: the float GEMM, activations, saved activations, and the
// backward passes of the norms.
#include "backend/cpu/cpu_backend.h"
#include "base/error.h"

namespace kbit::cpu {
namespace {

Strided strided(const View& view, std::int64_t row, std::int64_t col) {
  return {view.at(row, col), view.row_step, view.col_step};
}

/// The epilogue that `options` describes, for one row of a group's results.
Epilogue row_epilogue(const Tensor& y, const LinearOptions& options, const Tensor& out,
                      std::int64_t row) {
  return {.y = {y.data<float>(row)},
          .up = {options.gated ? y.data<float>(row) + out.cols() : nullptr},
          .activation = options.activation,
          .softcap = options.softcap,
          .out = out.data<float>(row),
          .count = out.cols()};
}

/// Calls `body(first, count)` for runs of whole blocks, and returns how many values those cover.
template <class Body>
std::int64_t for_whole_blocks(Machine& machine, std::int64_t values, const Body& body) {
  constexpr std::int64_t kRun = 16384;
  const std::int64_t whole = values / kBlock * kBlock;
  machine.pool.run(divide_up(whole, kRun), [&](std::int64_t run, int) {
    body(run * kRun, std::min(kRun, whole - run * kRun));
  });
  return whole;
}

}  // namespace

void CpuBackend::copy(const View& from, const View& to, Into into) {
  if (from.col_step == 1 || into == Into::add) return HostBackend::copy(from, to, into);
  KBIT_CHECK(from.rows == to.rows && from.cols == to.cols && to.col_step == 1);
  const auto zone = machine_.zone("copies");
  constexpr std::int64_t kBandRows = 64;
  machine_.for_each(divide_up(to.rows, kBandRows), kBandRows * to.cols,
                    [&](std::int64_t band, int) {
                      const std::int64_t first = band * kBandRows;
                      machine_.kernels.transpose_floats({from.at(first, 0), from.col_step}, to.cols,
                                                        std::min(kBandRows, to.rows - first),
                                                        to.at(first, 0), to.row_step);
                    });
}

void CpuBackend::matmul(const View& a, const View& b, float factor, const View& c, Into into) {
  const auto zone = machine_.zone("adapters");
  KBIT_CHECK(a.cols == b.rows && a.cols > 0 && a.rows == c.rows && b.cols == c.cols &&
             c.col_step == 1);
  constexpr std::int64_t kTaskRows = 48;
  constexpr std::int64_t kSmallFactor = 1 << 20;
  if (b.col_step != 1 && c.rows > kTaskRows && b.rows * b.cols <= kSmallFactor) {
    // Every task would otherwise transpose `b` for itself.
    const Tensor plain = temporary(DType::float32, b.rows, b.cols);
    copy(b, plain, Into::replace);
    return matmul(a, plain, factor, c, into);
  }
  // Tasks divide the rows of the result, or its columns if `b` is the larger operand.
  const bool by_rows = c.rows > kTaskRows && b.col_step == 1 && b.rows * b.cols <= kSmallFactor;
  const std::int64_t task_rows = by_rows ? kTaskRows : c.rows;
  const std::int64_t task_cols =
      by_rows ? c.cols : round_up(divide_up(1 << 17, c.rows * a.cols + 1), 64);
  const std::int64_t runs = divide_up(c.cols, task_cols);
  machine_.pool.run(by_rows ? divide_up(c.rows, task_rows) : runs, [&](std::int64_t task, int) {
    const std::int64_t row = task / runs * task_rows;
    const std::int64_t col = task % runs * task_cols;
    machine_.kernels.float_gemm({.a = strided(a, row, 0),
                                 .b = strided(b, 0, col),
                                 .c = c.at(row, col),
                                 .c_row_step = c.row_step,
                                 .rows = std::min(task_rows, c.rows - row),
                                 .cols = std::min(task_cols, c.cols - col),
                                 .depth = a.cols,
                                 .factor = factor,
                                 .adds = into == Into::add});
  });
}

Tensor CpuBackend::activate(const Tensor& y, const LinearOptions& options) {
  const auto zone = machine_.zone("activations");
  Tensor out = temporary(DType::float32, y.rows(), y.cols() / (options.gated ? 2 : 1));
  machine_.for_each(y.rows(), y.cols(), [&](std::int64_t row, int) {
    machine_.kernels.apply_epilogue(row_epilogue(y, options, out, row));
  });
  return out;
}

Tensor CpuBackend::activate_backward(const Tensor& y, const LinearOptions& options,
                                     const Tensor& dy) {
  const auto zone = machine_.zone("activations");
  Tensor dx = temporary(DType::float32, y.rows(), y.cols());
  machine_.for_each(y.rows(), y.cols(), [&](std::int64_t row, int) {
    machine_.kernels.epilogue_backward(row_epilogue(y, options, dy, row), dx.data<float>(row),
                                       dx.data<float>(row) + dy.cols());
  });
  return dx;
}

Tensor CpuBackend::compress(const Tensor& x, DType dtype) {
  const auto zone = machine_.zone("copies");
  Tensor y = temporary(dtype, x.rows(), x.cols());
  const std::int64_t values = x.rows() * x.cols();
  const std::int64_t done =
      for_whole_blocks(machine_, values, [&](std::int64_t first, std::int64_t count) {
        machine_.kernels.compress(x.data<float>() + first, count, dtype,
                                  y.data<std::byte>() + 2 * first);
      });
  convert(x.data<float>() + done, DType::float32, y.data<std::byte>() + 2 * done, dtype,
          values - done);
  return y;
}

Tensor CpuBackend::expand(const Tensor& compressed) {
  const auto zone = machine_.zone("copies");
  Tensor y = temporary(DType::float32, compressed.rows(), compressed.cols());
  const std::byte* bytes = compressed.data<std::byte>();
  const std::int64_t values = y.rows() * y.cols();
  const std::int64_t done =
      for_whole_blocks(machine_, values, [&](std::int64_t first, std::int64_t count) {
        machine_.kernels.expand(bytes + 2 * first, count, compressed.dtype(),
                                y.data<float>() + first);
      });
  convert(bytes + 2 * done, compressed.dtype(), y.data<float>() + done, DType::float32,
          values - done);
  return y;
}

Tensor CpuBackend::normalize_backward(const Tensor& x, const Norm& norm, const Tensor& dy) {
  const auto zone = machine_.zone("norms");
  Tensor dx = temporary(DType::float32, x.rows(), x.cols());
  machine_.for_each(x.rows(), x.cols(), [&](std::int64_t row, int) {
    machine_.kernels.normalize_backward(x.data<float>(row), row_norm(norm), dy.data<float>(row),
                                        dx.data<float>(row));
  });
  return dx;
}

void CpuBackend::qk_norm_backward(const Tensor& qkv, const AttentionShape& shape,
                                  const Norm& queries, const Norm& keys, const Tensor& dy) {
  const auto zone = machine_.zone("norms");
  machine_.for_each(qkv.rows(), qkv.cols(), [&](std::int64_t row, int) {
    for (std::int64_t head = 0; head < shape.heads + shape.kv_heads; ++head) {
      float* d = dy.data<float>(row) + head * shape.head_dim;
      machine_.kernels.normalize_backward(qkv.data<float>(row) + head * shape.head_dim,
                                          row_norm(head < shape.heads ? queries : keys), d, d);
    }
  });
}

}  // namespace kbit::cpu
