#include "backend/cpu/cpu_backend.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>

#include "backend/cpu/isa.h"
#include "base/clock.h"

namespace kbit::cpu {

CpuBackend::CpuBackend(std::string_view isa, int threads)
    : CpuBackend(isa, kernels_for(isa), threads) {}

CpuBackend::CpuBackend(std::string_view isa, const Kernels& kernels, int threads)
    : isa_(isa), machine_(kernels, threads) {}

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
  machine_.for_each(qkv.rows(), qkv.cols(), [&](std::int64_t row, int) {
    kernel(qkv.data<float>(row), shape.heads + shape.kv_heads, shape.head_dim,
           table.data<float>(row), static_cast<int>(table.cols() / 2),
           direction == RopeDirection::forward ? 1.0F : -1.0F);
  });
}

Routing CpuBackend::moe_route(const Tensor& logits, int top_k, bool renormalize) {
  const auto zone = machine_.zone("moe routing");
  Routing routing{temporary(DType::int32, logits.rows(), top_k),
                  temporary(DType::float32, logits.rows(), top_k)};
  const std::int64_t count = logits.cols();
  machine_.for_each(logits.rows(), count * top_k, [&](std::int64_t row, int) {
    const float* z = logits.data<float>(row);
    std::int32_t* best = routing.experts.data<std::int32_t>(row);
    for (int expert = 0; expert < count; ++expert) {
      int place = std::min(expert, top_k);
      for (; place > 0 && z[expert] > z[best[place - 1]]; --place) {
        if (place < top_k) best[place] = best[place - 1];
      }
      if (place < top_k) best[place] = expert;
    }
    const float top = machine_.kernels.largest(z, count);
    const std::span weights(routing.weights.data<float>(row), top_k);
    for (int i = 0; i < top_k; ++i) weights[i] = std::exp(z[best[i]] - top);
    const float total = renormalize ? std::accumulate(weights.begin(), weights.end(), 0.0F)
                                    : machine_.kernels.sum_exp(z, count, top, 1, -HUGE_VALF);
    for (float& weight : weights) weight /= total;
  });
  return routing;
}

Tensor CpuBackend::moe_combine(const Tensor& y, const Tensor& weights, const Tensor& residual) {
  const auto zone = machine_.zone("moe routing");
  Tensor combined = temporary(DType::float32, weights.rows(), y.cols());
  machine_.for_each(combined.rows(), weights.cols() * y.cols(), [&](std::int64_t row, int) {
    float* sum = combined.data<float>(row);
    for (std::int64_t k = 0; k < weights.cols(); ++k) {
      machine_.kernels.scale_add(y.data<float>(row * weights.cols() + k),
                                 weights.data<float>(row)[k],
                                 k == 0 ? residual.data<float>(row) : sum, y.cols(), sum);
    }
  });
  return combined;
}

}  // namespace kbit::cpu
