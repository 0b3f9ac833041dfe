#include "ops/lora.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "ops/linear.h"
#include "ops/ops.h"

namespace kbit::ops {
namespace {

Tensor dropped(const Tensor& x, const LoraTerm& term) {
  return term.dropout == 0 ? x : x.backend().dropout(x, term.dropout, term.dropout_key);
}

/// `middle` is dropout(x) · aᵀ.
void lora_backward(const LoraTerm& term, const Tensor& x, const Tensor& middle,
                   const Tensor& all_dy, const GradientSlot& dx) {
  Backend& backend = x.backend();
  const Lora& lora = *term.lora;
  const View dy(all_dy, term.column, lora.b.data.rows());
  const Tensor d_middle = backend.temporary(DType::float32, middle.rows(), middle.cols());
  backend.matmul(dy, lora.b.data, lora.scale, d_middle, Into::replace);
  if (lora.b.requires_grad()) {
    // Computing the transpose lets the matmul read its large operand along the rows.
    const Tensor d_transposed = backend.temporary(DType::float32, middle.cols(), dy.cols);
    backend.matmul(View(middle).transposed(), dy, lora.scale, d_transposed, Into::replace);
    const auto [target, into] = GradientSlot(lora.b).open(backend);
    backend.copy(View(d_transposed).transposed(), target, into);
  }
  if (lora.a.requires_grad()) {
    const auto [target, into] = GradientSlot(lora.a).open(backend);
    backend.matmul(View(d_middle).transposed(), dropped(x, term), 1, target, into);
  }
  if (!dx) return;
  if (term.dropout == 0) {
    const auto [target, into] = dx.open(backend);
    return backend.matmul(d_middle, lora.a.data, 1, target, into);
  }
  const Tensor d_dropped = backend.temporary(DType::float32, x.rows(), x.cols());
  backend.matmul(d_middle, lora.a.data, 1, d_dropped, Into::replace);
  dx.add(dropped(d_dropped, term));
}

}  // namespace

void add_lora(Tape& tape, Value& y, const Value& x, std::span<const LoraTerm> terms) {
  Backend& backend = x.data.backend();
  const bool needs_grad = std::ranges::any_of(
      terms, [&](const LoraTerm& term) { return tape.needs_grad(x, term.lora->a, term.lora->b); });
  std::vector<std::pair<LoraTerm, Tensor>> middles;
  for (const LoraTerm& term : terms) {
    const Lora& lora = *term.lora;
    const View a = lora.a_transposed ? View(lora.a_transposed) : View(lora.a.data).transposed();
    const View b = lora.b_transposed ? View(lora.b_transposed) : View(lora.b.data).transposed();
    const Tensor middle = backend.temporary(DType::float32, x.data.rows(), a.cols);
    backend.matmul(dropped(x.data, term), a, 1, middle, Into::replace);
    backend.matmul(middle, b, lora.scale, {y.data, term.column, b.cols}, Into::add);
    if (needs_grad) middles.emplace_back(term, middle);
  }
  if (!needs_grad) return;
  tape.record_change(y,
                     [dx = GradientSlot(x), saved = tape.save(x.data), middles](const Tensor& dy) {
                       const Tensor input = Tape::restore(saved);
                       for (const auto& [term, middle] : middles)
                         lora_backward(term, input, middle, dy, dx);
                     });
}

Value fused_lora_linear(Tape& tape, const Value& x, std::span<const Weights> group,
                        std::span<const LoraTerm> terms, const LinearOptions& options,
                        const Value& residual) {
  const auto gradient_of = [](const Value& v) { return v.gradient ? *v.gradient : Tensor(); };
  std::array<LoraFactors, kMaxProjections> factors;
  bool needs_grad = tape.needs_grad(x, residual);
  for (size_t i = 0; i < terms.size(); ++i) {
    const auto& [lora, probability, key, column] = terms[i];
    factors.at(i) = {lora->a.data, lora->b.data, lora->scale,          probability,
                     key,          column,       gradient_of(lora->a), gradient_of(lora->b)};
    needs_grad = needs_grad || tape.needs_grad(lora->a, lora->b);
  }
  LinearBackward backward;
  Value y{x.data.backend().lora_linear(x.data, group, std::span(factors).first(terms.size()),
                                       options, needs_grad ? &backward : nullptr)};
  if (!needs_grad) return y;
  tape.record(y, [backward = std::move(backward), dx = GradientSlot(x),
                  d_residual = GradientSlot(residual)](const Tensor& dy) {
    const auto [target, into] = dx ? dx.open(dy.backend()) : std::pair(Tensor(), Into::replace);
    backward(dy, target, into);
    d_residual.add(dy);
  });
  return y;
}

Value apply_dora(Tape& tape, const Value& y, const Lora& lora) {
  return scale_columns(tape, y, scale_columns(tape, {lora.inverse_norms}, lora.magnitude));
}

}  // namespace kbit::ops
