#include "backend/cpu/cpu_backend.h"

#include <cmath>
#include <cstring>

#include "backend/cpu/isa.h"
#include "base/clock.h"
#include "base/error.h"

namespace kbit::cpu {

CpuBackend::CpuBackend(std::string_view isa, int threads)
    : CpuBackend(isa, kernels_for(isa), threads) {}

CpuBackend::CpuBackend(std::string_view isa, const Kernels& kernels, int threads)
    : isa_(isa), machine_(kernels, threads) {}

DeviceInfo CpuBackend::info() const {
  return {.device = "cpu", .isa = isa_, .threads = machine_.pool.size()};
}

double CpuBackend::measure_bandwidth() {
  // Far more than the last-level cache holds.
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

Tensor CpuBackend::rms_norm(const Tensor& x, const RmsNorm& norm) {
  Tensor y = temporary(DType::float32, x.rows(), x.cols());
  machine_.for_each(x.rows(), x.cols(), [&](std::int64_t row, int) {
    machine_.kernels.rms_norm(x.data<float>(row), norm.weight.data<float>(), norm.epsilon, x.cols(),
                              y.data<float>(row));
  });
  return y;
}

void CpuBackend::rotate(const Tensor& qkv, const AttentionShape& shape, const Tensor& table) {
  machine_.for_each(qkv.rows(), qkv.cols(), [&](std::int64_t row, int) {
    machine_.kernels.rotate(qkv.data<float>(row), shape.heads + shape.kv_heads, shape.head_dim,
                            table.data<float>(row), static_cast<int>(table.cols() / 2));
  });
}

void CpuBackend::cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& losses) {
  const Kernels& kernels = machine_.kernels;
  machine_.for_each(logits.rows(), logits.cols(), [&](std::int64_t row, int) {
    const float* z = logits.data<float>(row);
    const float top = kernels.largest(z, logits.cols());
    const float total = kernels.sum_exp(z, logits.cols(), top, 1, -HUGE_VALF);
    *losses.data<float>(row) = top - z[*targets.data<TokenId>(row)] + std::log(total);
  });
}

}  // namespace kbit::cpu
