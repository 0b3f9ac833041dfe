// What turns a forward pass into gradients.
#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "backend/backend.h"

namespace kbit {

/// A float32 tensor, and the place where the gradient of the loss with respect to it adds up.
struct Value {
  Tensor data;
  /// Null if nothing that is trained leads to it. Otherwise absent until the first contribution;
  /// a parameter's is there from the start. No two values share a gradient's memory.
  std::shared_ptr<Tensor> gradient;

  explicit operator bool() const { return static_cast<bool>(data); }
  bool requires_grad() const { return gradient != nullptr; }
};

/// The backward steps of the operations that have run. A tape that is off keeps nothing, and
/// allocates nothing.
class Tape {
 public:
  Tape() = default;
  /// A tape that is on. Unless `compute` is float32, it keeps activations in 16 bits.
  explicit Tape(Compute compute) : is_on_(true), is_exact_(compute == Compute::float32) {}

  bool is_on() const { return is_on_; }
  /// An empty tape with the same settings.
  Tape sibling() const;

  /// Whether an operation on these inputs needs a backward step.
  template <class... Values>
  bool needs_grad(const Values&... inputs) const {
    return is_on_ && (inputs.requires_grad() || ...);
  }

  /// Makes `result` traced, and has `step(gradient)` called if it gets one. The step may overwrite
  /// the gradient, or give it away.
  void record(Value& result, std::function<void(Tensor gradient)> step);
  /// For an operation that changed `value` in place: `step` turns the gradient of the new value
  /// into that of the old one, in place too.
  void record_change(Value& value, std::function<void(const Tensor& gradient)> step);

  /// A copy of an activation for a backward step, which `restore` undoes.
  Tensor save(const Tensor& activation, DType narrow = DType::bfloat16) const;
  static Tensor restore(const Tensor& kept);

  /// Runs the steps, last first, freeing what each has kept.
  void backward();

 private:
  bool is_on_ = false;
  bool is_exact_ = true;
  std::vector<std::function<void()>> steps_;
};

/// Where a value's gradient goes. Unlike the value, it does not keep the data in memory.
class GradientSlot {
 public:
  explicit GradientSlot(const Value& value);

  explicit operator bool() const { return gradient_ != nullptr; }
  /// Does nothing if the value is not traced. `contribution` is given away.
  void add(Tensor contribution) const;
  /// For a kernel that writes its contribution there itself.
  std::pair<Tensor, Into> open(Backend& backend) const;

 private:
  std::shared_ptr<Tensor> gradient_;
  std::int64_t rows_;
  std::int64_t cols_;
};

}  // namespace kbit
