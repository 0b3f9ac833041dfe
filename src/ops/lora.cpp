#include <algorithm>
#include <array>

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
  const View dy(all_dy, term.column, term.b.data.rows());
  const Tensor d_middle = backend.temporary(DType::float32, middle.rows(), middle.cols());
  backend.matmul(dy, term.b.data, term.scale, d_middle, Into::replace);
  if (term.b.requires_grad()) {
    // This way round, the large factor is read along its rows.
    const Tensor d_transposed = backend.temporary(DType::float32, middle.cols(), dy.cols);
    backend.matmul(View(middle).transposed(), dy, term.scale, d_transposed, Into::replace);
    const auto [target, into] = GradientSlot(term.b).open(backend);
    backend.copy(View(d_transposed).transposed(), target, into);
  }
  if (term.a.requires_grad()) {
    const auto [target, into] = GradientSlot(term.a).open(backend);
    backend.matmul(View(d_middle).transposed(), dropped(x, term), 1, target, into);
  }
  if (!dx) return;
  if (term.dropout == 0) {
    const auto [target, into] = dx.open(backend);
    return backend.matmul(d_middle, term.a.data, 1, target, into);
  }
  const Tensor d_seen = backend.temporary(DType::float32, x.rows(), x.cols());
  backend.matmul(d_middle, term.a.data, 1, d_seen, Into::replace);
  dx.add(dropped(d_seen, term));
}

}  // namespace

void add_lora(Tape& tape, Value& y, const Value& x, std::span<const LoraTerm> terms) {
  Backend& backend = x.data.backend();
  const bool needs_grad = std::ranges::any_of(
      terms, [&](const LoraTerm& term) { return tape.needs_grad(x, term.a, term.b); });
  std::vector<std::pair<LoraTerm, Tensor>> kept_terms;
  for (const LoraTerm& term : terms) {
    const View a = term.a_transposed ? View(term.a_transposed) : View(term.a.data).transposed();
    const View b = term.b_transposed ? View(term.b_transposed) : View(term.b.data).transposed();
    const Tensor middle = backend.temporary(DType::float32, x.data.rows(), a.cols);
    backend.matmul(dropped(x.data, term), a, 1, middle, Into::replace);
    backend.matmul(middle, b, term.scale, {y.data, term.column, b.cols}, Into::add);
    if (needs_grad) kept_terms.emplace_back(term, middle);
  }
  if (!needs_grad) return;
  tape.record_change(
      y, [dx = GradientSlot(x), kept = tape.save(x.data), kept_terms](const Tensor& dy) {
        const Tensor input = Tape::restore(kept);
        for (const auto& [term, middle] : kept_terms) lora_backward(term, input, middle, dy, dx);
      });
}

Value lora_linear(Tape& tape, const Value& x, std::span<const Weights> group,
                  std::span<const LoraTerm> terms, LinearOptions options, const Value& residual) {
  Backend& backend = x.data.backend();
  const auto gradient_of = [](const Value& v) {
    return v.requires_grad() ? *v.gradient : Tensor();
  };
  std::array<LoraFactors, 3> factors;
  bool needs_grad = tape.needs_grad(x, residual);
  for (size_t i = 0; i < terms.size(); ++i) {
    const LoraTerm& term = terms[i];
    factors.at(i) = {term.a.data,      term.b.data, term.scale,          term.dropout,
                     term.dropout_key, term.column, gradient_of(term.a), gradient_of(term.b)};
    needs_grad = needs_grad || tape.needs_grad(term.a, term.b);
  }
  options.residual = residual.data;
  LinearBackward backward;
  Value y{backend.lora_linear(x.data, group, std::span(factors).first(terms.size()), options,
                              needs_grad ? &backward : nullptr)};
  if (!needs_grad) return y;
  tape.record(y, [backward = std::move(backward), dx = GradientSlot(x),
                  d_residual = GradientSlot(residual)](const Tensor& dy) {
    const auto [target, into] = dx ? dx.open(dy.backend()) : std::pair(Tensor(), Into::replace);
    backward(dy, target, into);
    d_residual.add(dy);
  });
  return y;
}

}  // namespace kbit::ops
