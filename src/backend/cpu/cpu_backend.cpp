#include "backend/cpu/cpu_backend.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>

#include "backend/cpu/isa.h"
#include "base/clock.h"
#include "base/error.h"

namespace kbit::cpu {

CpuBackend::CpuBackend(std::string_view isa, int threads)
    : CpuBackend(isa, kernels_for(isa), threads) {}

CpuBackend::CpuBackend(std::string_view isa, const Kernels& kernels, int threads,
                       size_t chunk_bytes)
    : HostBackend(chunk_bytes), isa_(isa), machine_(kernels, threads) {}

DeviceInfo CpuBackend::info() const {
  return {.device = "cpu", .isa = isa_, .threads = machine_.pool.size()};
}

double CpuBackend::measure_bandwidth() {
  // The buffer is far larger than the last-level cache.
  constexpr std::int64_t kTasks = 128;
  constexpr std::int64_t kTaskFloats = 1 << 20;
  const Pages memory(kTasks * kTaskFloats * sizeof(float), Pages::Size::huge);
  auto* values = reinterpret_cast<float*>(memory.data());
  machine_.pool.run(kTasks, [&](std::int64_t task, int) {
    std::fill_n(values + task * kTaskFloats, kTaskFloats, 1.0F);
  });
  double best = HUGE_VAL;
  for (int pass = 0; pass < 5; ++pass) {
    const Stopwatch clock;
    machine_.pool.run(kTasks, [&](std::int64_t task, int) {
      machine_.kernels.stream(values + task * kTaskFloats, kTaskFloats);
    });
    best = std::min(best, clock.seconds());
  }
  return static_cast<double>(memory.size()) / best;
}

double CpuBackend::measure_dot_rate() {
  constexpr std::int64_t kRounds = 1 << 16;
  const std::int64_t tasks = std::int64_t{16} * machine_.pool.size();
  double best = 0;
  // The measurement is long enough to outlast a neighbour's burst on a shared host.
  for (const Stopwatch whole; whole.seconds() < 0.25;) {
    std::atomic<std::int64_t> products = 0;
    const Stopwatch clock;
    // A scalar emulation is a thousand times slower.
    const std::int64_t rounds = is_emulation(isa_) ? kRounds >> 10 : kRounds;
    machine_.pool.run(tasks,
                      [&](std::int64_t, int) { products += machine_.kernels.peak_dots(rounds); });
    best = std::max(best, 2 * static_cast<double>(products) / clock.seconds());
  }
  return best;
}

void CpuBackend::for_rows(std::int64_t rows, std::int64_t cols,
                          const std::function<void(std::int64_t row)>& body) {
  const auto zone = machine_.zone("copies");
  machine_.for_each(rows, cols, [&](std::int64_t row, int) { body(row); });
}

void CpuBackend::release_unused_memory() {
  HostBackend::release_unused_memory();
  for (const auto& worker : workers_) worker->release_unused_memory();
}

void CpuBackend::clear(const Tensor& target) {
  constexpr size_t kRunBytes = 1 << 20;
  const size_t bytes = target.bytes();
  machine_.pool.run(
      divide_up(static_cast<std::int64_t>(bytes), kRunBytes), [&](std::int64_t run, int) {
        const size_t first = run * kRunBytes;
        std::memset(target.data<std::byte>() + first, 0, std::min(kRunBytes, bytes - first));
      });
}

Tensor CpuBackend::gather_rows(const Tensor& table, const Tensor& indices) {
  const std::int32_t* ids = indices.data<std::int32_t>();
  for (std::int64_t row = 0; row < indices.rows(); ++row)
    KBIT_CHECK(ids[row] >= 0 && ids[row] < table.rows());
  const HostMatrix source{table.data<std::byte>(), table.dtype(), table.rows(), table.cols()};
  Tensor y = temporary(DType::float32, indices.rows(), table.cols());
  machine_.for_each(y.rows(), y.cols(), [&](std::int64_t row, int) {
    convert(source.row(ids[row]), source.dtype, y.data<float>(row), DType::float32, y.cols());
  });
  return y;
}

void CpuBackend::scatter_add_rows(const Tensor& dy, const Tensor& indices, const Tensor& table) {
  // Indices may repeat, so the threads divide the columns.
  const std::int64_t width = round_up(divide_up(dy.cols(), machine_.pool.size()), 256);
  machine_.for_each(divide_up(dy.cols(), width), dy.rows() * width, [&](std::int64_t run, int) {
    const std::int64_t first = run * width;
    for (std::int64_t row = 0; row < dy.rows(); ++row) {
      float* sum = table.data<float>(indices.data<std::int32_t>()[row]) + first;
      machine_.kernels.scale_add(dy.data<float>(row) + first, 1, sum,
                                 std::min(width, dy.cols() - first), sum);
    }
  });
}

Tensor CpuBackend::scale_add(const Tensor& x, float factor, const Tensor& other) {
  const auto zone = machine_.zone("copies");
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  machine_.for_each(x.rows(), x.cols(), [&](std::int64_t row, int) {
    machine_.kernels.scale_add(x.data<float>(row), factor,
                               other ? other.data<float>(row % other.rows()) : nullptr, x.cols(),
                               y.data<float>(row));
  });
  return y;
}

Tensor CpuBackend::normalize(const Tensor& x, const Norm& norm) {
  const auto zone = machine_.zone("norms");
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  machine_.for_each(x.rows(), x.cols(), [&](std::int64_t row, int) {
    machine_.kernels.normalize(x.data<float>(row), row_norm(norm), y.data<float>(row));
  });
  return y;
}

void CpuBackend::qk_norm(const Tensor& qkv, const AttentionShape& shape, const Norm& queries,
                         const Norm& keys) {
  const auto zone = machine_.zone("norms");
  machine_.for_each(qkv.rows(), qkv.cols(), [&](std::int64_t row, int) {
    float* x = qkv.data<float>(row);
    for (int head = 0; head < shape.heads + shape.kv_heads; ++head, x += shape.head_dim) {
      machine_.kernels.normalize(x, row_norm(head < shape.heads ? queries : keys), x);
    }
  });
}

void CpuBackend::apply_rope(const Tensor& qkv, const AttentionShape& shape, const Tensor& table,
                            RopeStyle style, RopeDirection direction) {
  const auto zone = machine_.zone("rope");
  const Kernels& kernels = machine_.kernels;
  const auto kernel = style == RopeStyle::neox ? kernels.rope_neox : kernels.rope_interleaved;
  const auto pairs = static_cast<int>(table.cols() / 2);
  machine_.for_each(qkv.rows(), qkv.cols(), [&](std::int64_t row, int) {
    float* x = qkv.data<float>(row);
    const float* angles = table.data<float>(row);
    kernel(x, shape.heads + shape.kv_heads, shape.head_dim, angles, pairs,
           direction == RopeDirection::forward ? 1.0F : -1.0F);
    if (table.cols() == 2 * pairs) return;
    for (int head = 0; head < shape.heads; ++head, x += shape.head_dim)
      kernels.scale_add(x, angles[2 * pairs], nullptr, 2 * pairs, x);
  });
}

}  // namespace kbit::cpu
