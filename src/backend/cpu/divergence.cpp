// The divergence from a teacher, with a row for each task. kernels/divergence.h has the formulas.
#include <cmath>

#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {

void CpuBackend::divergence(const Tensor& logits, const Tensor& teacher_logits,
                            const DivergenceParams& params, const Tensor& losses, float weight) {
  const auto zone = machine_.zone("loss");
  const Kernels& kernels = machine_.kernels;
  const std::int64_t count = logits.cols();
  const float factor = 1 / params.temperature;
  const auto normalized = [&](float* z) {
    const float top = kernels.largest(z, count);
    return DivergenceRow::Logits{z, top,
                                 std::log(kernels.sum_exp(z, count, top, factor, -HUGE_VALF))};
  };
  const bool is_mixed = params.beta != 0 && params.beta != 1;
  machine_.for_each(logits.rows(), 4 * count, [&](std::int64_t row, int) {
    kernels.divergence({.student = normalized(logits.data<float>(row)),
                        .teacher = normalized(teacher_logits.data<float>(row)),
                        .count = count,
                        .inverse_temperature = factor,
                        .beta = params.beta,
                        .log_student_weight = is_mixed ? std::log1p(-params.beta) : 0,
                        .log_teacher_weight = is_mixed ? std::log(params.beta) : 0,
                        .weight = weight,
                        .results = losses.data<float>(row)});
  });
}

}  // namespace kbit::cpu
