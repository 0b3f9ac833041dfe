// Reverse-mode automatic differentiation (autograd).
#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "backend/backend.h"

namespace kbit {

/// A float32 tensor, and the slot in which the gradient of the loss with respect to it accumulates.
struct Value {
  Tensor data;
  /// Null if the value depends on nothing that is trained. Otherwise the tensor is absent until the
  /// first contribution, except that a parameter's exists from the start. No two values share a
  /// gradient's memory.
  std::shared_ptr<Tensor> gradient;

  explicit operator bool() const { return static_cast<bool>(data); }
  bool requires_grad() const { return gradient != nullptr; }
};

/// Records the backward steps of the operations that run. A tape that is off records nothing, and
/// allocates nothing.
class Tape {
 public:
  Tape() = default;
  /// A tape that is on. Unless `compute` is float32, it saves activations in 16 bits.
  explicit Tape(Compute compute) : is_on_(true), is_exact_(compute == Compute::float32) {}

  bool is_on() const { return is_on_; }
  /// False in a training step that may compute in 16 bits, even while its tape is paused.
  bool is_exact() const { return is_exact_; }
  /// An empty tape with the same settings.
  Tape sibling() const;
  /// A tape that is off, but on which operations give the same bits as on this one.
  Tape paused() const;

  /// Whether an operation on these inputs needs a backward step.
  template <class... Values>
  bool needs_grad(const Values&... inputs) const {
    return is_on_ && (inputs.requires_grad() || ...);
  }

  /// Makes `result` require a gradient, and has `step(gradient)` called if it gets one. The step
  /// may overwrite the gradient, or pass it on.
  void record(Value& result, std::function<void(Tensor gradient)> step);
  /// For an operation that changed `value` in place: `step` turns the gradient of the new value
  /// into that of the old one, in place too.
  void record_change(Value& value, std::function<void(const Tensor& gradient)> step);

  /// Saves an activation for a backward step, as `narrow` unless the tape is exact. `restore` gives
  /// it back in float32.
  Tensor save(const Tensor& activation, DType narrow = DType::bfloat16) const;
  static Tensor restore(const Tensor& saved);

  /// The backward pass: runs the steps, last first, and frees what each has saved.
  void backward();

 private:
  bool is_on_ = false;
  bool is_exact_ = true;
  std::vector<std::function<void()>> steps_;
};

/// Where a value's gradient accumulates. Unlike the value, it does not keep the data in memory.
class GradientSlot {
 public:
  explicit GradientSlot(const Value& value);

  explicit operator bool() const { return gradient_ != nullptr; }
  /// Does nothing if the value requires no gradient. The slot may keep `contribution` and change
  /// it.
  void add(Tensor contribution) const;
  /// For a kernel that writes its contribution there itself: the tensor, and how to write to it.
  std::pair<Tensor, Into> open(Backend& backend) const;

 private:
  std::shared_ptr<Tensor> gradient_;
  std::int64_t rows_;
  std::int64_t cols_;
};

}  // namespace kbit
