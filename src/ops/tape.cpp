#include "ops/tape.h"

#include "base/interrupt.h"

namespace kbit {

Tape Tape::sibling() const {
  Tape tape;
  tape.is_on_ = is_on_;
  tape.is_exact_ = is_exact_;
  return tape;
}

Tape Tape::paused() const {
  Tape tape = sibling();
  tape.is_on_ = false;
  return tape;
}

void Tape::record(Value& result, std::function<void(Tensor gradient)> step) {
  check_interrupt();
  result.gradient = std::make_shared<Tensor>();
  steps_.emplace_back([slot = result.gradient, step = std::move(step)] {
    if (*slot) step(std::exchange(*slot, {}));
  });
}

void Tape::record_change(Value& value, std::function<void(const Tensor& gradient)> step) {
  if (!value.requires_grad()) value.gradient = std::make_shared<Tensor>();
  steps_.emplace_back([slot = value.gradient, step = std::move(step)] {
    if (*slot) step(*slot);
  });
}

Tensor Tape::save(const Tensor& activation, DType narrow) const {
  return is_exact_ ? activation : activation.backend().compress(activation, narrow);
}

Tensor Tape::restore(const Tensor& saved) {
  return saved.dtype() == DType::float32 ? saved : saved.backend().expand(saved);
}

void Tape::backward() {
  for (; !steps_.empty(); steps_.pop_back()) {
    check_interrupt();
    steps_.back()();
  }
}

void GradientSlot::add(Tensor contribution) const {
  if (!gradient_) return;
  if (*gradient_) return contribution.backend().copy(contribution, *gradient_, Into::add);
  *gradient_ = std::move(contribution);
}

GradientSlot::GradientSlot(const Value& value)
    : gradient_(value.gradient), rows_(value.data.rows()), cols_(value.data.cols()) {}

std::pair<Tensor, Into> GradientSlot::open(Backend& backend) const {
  if (*gradient_) return {*gradient_, Into::add};
  *gradient_ = backend.temporary(DType::float32, rows_, cols_);
  return {*gradient_, Into::replace};
}

}  // namespace kbit
