// The fallbacks of the grouped matmul. Those with LoRA or a gradient sort the entries by expert,
// gather each expert's rows, and run the back end's dense operations on them:
//
//   forward    middle = x · Aᵀ            y += scale · middle · Bᵀ
//   backward   d_middle = scale · dy · B   dB += scale · dyᵀ · middle   dA += d_middleᵀ · x
//              dx = dy · W + d_middle · A
//
// The backward pass computes `middle` again.
#include <algorithm>
#include <functional>

#include "backend/ops/moe.h"
#include "base/error.h"

namespace kbit {
namespace {

View transpose_of_factor(const Tensor& factor, const Tensor& transposed) {
  return transposed ? View(transposed) : View(factor).transposed();
}

Tensor expert_lora_middle(LinearOps& worker, const ExpertLora& lora, const Tensor& x) {
  Tensor middle = worker.temporary(DType::float32, x.rows(), lora.a.rows());
  worker.matmul({x, 0, lora.a.cols()}, transpose_of_factor(lora.a, lora.a_transposed), 1, middle,
                Into::replace);
  return middle;
}

/// `dx` may be absent.
void expert_lora_backward(LinearOps& worker, const ExpertLora& lora, const Tensor& x,
                          const View& dy, const Tensor& dx) {
  const std::int64_t rank = lora.a.rows();
  const Tensor d_middle = worker.temporary(DType::float32, x.rows(), rank);
  worker.matmul(dy, lora.b, lora.scale, d_middle, Into::replace);
  if (lora.b_gradient) {
    // Computing the transpose lets the matmul read its large operand along the rows.
    const Tensor transposed = worker.temporary(DType::float32, rank, dy.cols);
    worker.matmul(View(expert_lora_middle(worker, lora, x)).transposed(), dy, lora.scale,
                  transposed, Into::replace);
    const Tensor d_b = worker.temporary(DType::float32, dy.cols, rank);
    worker.copy(View(transposed).transposed(), d_b, Into::replace);
    worker.copy(d_b.reshaped(1, dy.cols * rank), lora.b_gradient.reshaped(1, dy.cols * rank),
                Into::add);
  }
  if (lora.a_gradient) {
    worker.matmul(View(d_middle).transposed(), {x, 0, lora.a.cols()}, 1, lora.a_gradient,
                  Into::add);
  }
  if (dx) worker.matmul(d_middle, lora.a, 1, {dx, 0, lora.a.cols()}, Into::add);
}

}  // namespace

void MoeOps::for_each_expert(std::span<const ExpertRun> runs, const ExpertTask& task) {
  for (const ExpertRun& run : runs) task(*this, run);
}

std::pair<Tensor, Tensor> MoeOps::sort_by_expert(const Tensor& choices, std::int64_t experts,
                                                 std::int64_t input_rows) {
  const std::int64_t count = choices.rows() * choices.cols();
  const auto host_choices = on_host<std::int32_t>(choices);
  const std::span<const std::int32_t> chosen(host_choices[0], count);
  next_places_.assign(experts, 0);
  for (const std::int32_t expert : chosen) ++next_places_[expert];
  runs_.clear();
  runs_.reserve(experts);
  std::int64_t first = 0;
  for (int expert = 0; expert < experts; ++expert) {
    const std::int64_t own = std::exchange(next_places_[expert], first);
    if (own > 0) runs_.push_back({expert, first, own});
    first += own;
  }

  const auto entries = on_host<std::int32_t>(temporary(DType::int32, count, 1));
  const auto rows = on_host<std::int32_t>(temporary(DType::int32, count, 1));
  for (std::int32_t entry = 0; entry < count; ++entry) {
    const std::int64_t place = next_places_[chosen[entry]]++;
    *entries[place] = entry;
    *rows[place] = static_cast<std::int32_t>(entry * input_rows / count);
  }
  return {entries.commit(), rows.commit()};
}

Tensor MoeOps::grouped_linear(const Tensor& x, const Tensor& choices,
                              std::span<const std::vector<Weights>> groups,
                              const LinearOptions& options) {
  KBIT_CHECK(!options.residual);
  const auto experts = on_host<std::int32_t>(choices);
  Tensor y = temporary(DType::float32, choices.rows() * choices.cols(),
                       linear_width(x, groups[0], options));
  for (std::int64_t row = 0; row < y.rows(); ++row) {
    const Tensor input = x.slice(row / (y.rows() / x.rows()), 1);
    copy(linear(input, groups[experts[0][row]], options), y.slice(row, 1), Into::replace);
  }
  return y;
}

void MoeOps::add_grouped_lora(const Tensor& x, const Tensor& choices,
                              std::span<const GroupedLora> updates, const Tensor& y) {
  if (updates.empty()) return;
  const auto sorted = sort_by_expert(choices, std::ssize(updates[0].experts), x.rows());
  const auto task = [&](LinearOps& worker, const ExpertRun& run) {
    const Tensor own_x = worker.gather_rows(x, sorted.second.slice(run.first, run.count));
    const Tensor sum = worker.temporary(DType::float32, run.count, y.cols());
    worker.clear(sum);
    for (const GroupedLora& update : updates) {
      const ExpertLora& lora = update.experts[run.expert];
      if (!lora.a) continue;
      worker.matmul(expert_lora_middle(worker, lora, own_x),
                    transpose_of_factor(lora.b, lora.b_transposed), lora.scale,
                    {sum, update.column, lora.b.rows()}, Into::add);
    }
    worker.scatter_add_rows(sum, sorted.first.slice(run.first, run.count), y);
  };
  // A std::function holds a reference without allocating.
  for_each_expert(runs_, std::cref(task));
}

Tensor MoeOps::grouped_linear_backward(const Tensor& dy, const Tensor& choices,
                                       std::span<const std::vector<Weights>> groups,
                                       std::span<const GroupedLora> updates, const Tensor& x,
                                       std::int64_t input_rows) {
  const auto sorted = sort_by_expert(choices, std::ssize(groups), x.rows());
  // Each entry's gradient has a row of its own, so that no two experts write to the same place.
  Tensor dx;
  if (input_rows != 0) {
    dx = temporary(DType::float32, dy.rows(), groups[0][0].matrix->cols());
    clear(dx);
  }
  for_each_expert(runs_, [&](LinearOps& worker, const ExpertRun& run) {
    const Tensor entries = sorted.first.slice(run.first, run.count);
    const Tensor own_dy = worker.gather_rows(dy, entries);
    const Tensor own_dx = dx ? worker.temporary(DType::float32, run.count, dx.cols()) : Tensor();
    if (dx) worker.linear_backward(own_dy, groups[run.expert], own_dx, Into::replace);
    Tensor own_x;
    for (const GroupedLora& update : updates) {
      const ExpertLora& lora = update.experts[run.expert];
      if (!lora.a) continue;
      if (!own_x) own_x = worker.gather_rows(x, sorted.second.slice(run.first, run.count));
      expert_lora_backward(worker, lora, own_x, {own_dy, update.column, lora.b.rows()}, own_dx);
    }
    if (dx) worker.scatter_add_rows(own_dx, entries, dx);
  });
  if (!dx || input_rows == dx.rows()) return dx;
  const Tensor ones = temporary(DType::float32, choices.rows(), choices.cols());
  write(ones, std::vector<float>(dx.rows(), 1).data());
  return moe_combine(dx, ones, {});
}

}  // namespace kbit
