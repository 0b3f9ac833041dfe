#include "backend/ops/lora.h"

#include "base/error.h"

namespace kbit {

Tensor LoraOps::lora_linear(const Tensor& /*x*/, std::span<const Weights> /*group*/,
                            std::span<const LoraFactors> /*terms*/,
                            const LinearOptions& /*options*/, LinearBackward* /*backward*/) {
  fail_check("fuses_lora(...)", __FILE__, __LINE__);
}

PackedLora LoraOps::pack_lora(const Tensor& a, const Tensor& b, float scale) {
  return {a, b, static_cast<int>(a.rows()), scale};
}

Tensor LoraOps::multi_lora_linear(const Tensor& x, std::span<const Weights> group,
                                  std::span<const LoraSegment> updates,
                                  const LinearOptions& options) {
  const Tensor input = options.norm != nullptr ? normalize(x, *options.norm) : x;
  Tensor y = linear(input, group, {});
  for (const auto& [factors, part, first_row, rows] : updates) {
    std::int64_t column = 0;
    for (const Weights& before : group.first(part)) column += before.matrix->rows();
    const Tensor middle = temporary(DType::float32, rows, factors->rank);
    matmul(input.slice(first_row, rows), View(factors->a).transposed(), 1, middle, Into::replace);
    matmul(middle, View(factors->b).transposed(), factors->scale,
           {y.slice(first_row, rows), column, factors->b.rows()}, Into::add);
  }
  if (options.activates()) {
    y = activate(
        y, {.activation = options.activation, .gated = options.gated, .softcap = options.softcap});
  }
  return options.residual ? scale_add(y, 1, options.residual) : y;
}

}  // namespace kbit
