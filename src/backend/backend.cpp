#include "backend/backend.h"

#include "base/error.h"
#include "base/os/machine.h"

namespace kbit {
namespace {

Error no_int8_cache(const DeviceInfo& device) {
  return error("--kv-cache-dtype int8 is not supported on {}", device.device)
      .cure("use --kv-cache-dtype auto, or --device cpu");
}

}  // namespace

Choice<std::uint64_t> Backend::memory_budget(std::uint64_t max_memory) const {
  return kbit::memory_budget(max_memory);
}

double Backend::total_of_squares(std::span<const Tensor> tensors) {
  double total = 0;
  for (const Tensor& x : tensors) total += sum_of_squares(x);
  return total;
}

Tensor Backend::lora_linear(const Tensor& /*x*/, std::span<const Weights> /*group*/,
                            std::span<const LoraFactors> /*terms*/,
                            const LinearOptions& /*options*/, LinearBackward* /*backward*/) {
  fail_check("fuses_lora(...)", __FILE__, __LINE__);
}

std::unique_ptr<KvCache> Backend::make_int8_kv_cache(const AttentionShape& /*shape*/,
                                                     int /*blocks*/) {
  throw no_int8_cache(info());
}

std::uint64_t Backend::int8_kv_block_bytes(const AttentionShape& /*shape*/) const {
  throw no_int8_cache(info());
}

PackedLora Backend::pack_lora(const Tensor& a, const Tensor& b, float scale) {
  return {transposed_copy(a), transposed_copy(b), static_cast<int>(a.rows()), scale};
}

Tensor Backend::multi_lora_linear(const Tensor& x, std::span<const Weights> group,
                                  std::span<const LoraSegment> updates,
                                  const LinearOptions& options) {
  const Tensor input = options.norm != nullptr ? normalize(x, *options.norm) : x;
  Tensor y = linear(input, group, {});
  for (const auto& [factors, part, first_row, rows] : updates) {
    std::int64_t column = 0;
    for (const Weights& before : group.first(part)) column += before.matrix->rows();
    const Tensor middle = temporary(DType::float32, rows, factors->rank);
    matmul(input.slice(first_row, rows), factors->a, 1, middle, Into::replace);
    matmul(middle, factors->b, factors->scale,
           {y.slice(first_row, rows), column, factors->b.cols()}, Into::add);
  }
  if (options.activates())
    y = activate(
        y, {.activation = options.activation, .gated = options.gated, .softcap = options.softcap});
  return options.residual ? scale_add(y, 1, options.residual) : y;
}

void Backend::head_loss(const Tensor& hidden, const LmHead& head, const Tensor& targets,
                        const Tensor& losses, float weight, const Tensor& d_hidden) {
  KBIT_CHECK(head.softcap == 0 && weight != 0);
  const Tensor values = logits(hidden, head);
  cross_entropy(values, targets, losses, weight);
  linear_backward(values, {&head.weights, 1}, d_hidden, Into::replace);
}

Tensor Backend::logits(const Tensor& hidden, const LmHead& head) {
  return linear(hidden, {&head.weights, 1}, {.softcap = head.softcap});
}

Tensor Backend::select_tokens(const Tensor& hidden, const LmHead& head,
                              std::span<const SampleRequest> requests) {
  return sample(logits(hidden, head), requests);
}

Tensor Backend::upload(std::span<const float> values, std::int64_t rows) {
  Tensor tensor = allocate(DType::float32, rows, std::ssize(values) / rows);
  write(tensor, values.data());
  return tensor;
}

Tensor Backend::upload(std::span<const std::int32_t> values) {
  Tensor tensor = allocate(DType::int32, std::ssize(values), 1);
  write(tensor, values.data());
  return tensor;
}

Tensor transposed_copy(const Tensor& x) {
  Tensor y = x.backend().allocate(DType::float32, x.cols(), x.rows());
  x.backend().copy(View(x).transposed(), y, Into::replace);
  return y;
}

std::int64_t linear_width(const Tensor& x, std::span<const Weights> group,
                          const LinearOptions& options) {
  std::int64_t width = 0;
  for (const Weights& weights : group) {
    KBIT_CHECK(weights.matrix->cols() == x.cols());
    width += weights.matrix->rows();
  }
  if (options.gated) {
    KBIT_CHECK(group.size() == 2 && group[0].matrix->rows() == group[1].matrix->rows());
    width /= 2;
  }
  const Tensor& residual = options.residual;
  KBIT_CHECK(!residual || (residual.rows() == x.rows() && residual.cols() == width));
  return width;
}

}  // namespace kbit
