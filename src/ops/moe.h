// The differentiable operations of a mixture of experts (MoE). backend/ops/moe.h says what they
// compute.
#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "ops/tape.h"

namespace kbit::ops {

/// A Routing whose weights can take a gradient.
struct TopK {
  Tensor experts;
  Value weights;
};
TopK moe_route(Tape& tape, const Value& logits, const RouterParams& params,
               const RouterTensors& tensors);

/// The grouped matmul with frozen weights, plus LoRA `updates`. The weights and the factors must
/// outlive the tape.
Value grouped_linear(Tape& tape, const Value& x, const Tensor& choices,
                     std::span<const std::vector<Weights>> groups,
                     std::span<const GroupedLora> updates);

Value clamped_swiglu(Tape& tape, const Value& y, const ClampedSwiglu& params);
Value moe_combine(Tape& tape, const Value& y, const Value& weights, const Value& residual);

}  // namespace kbit::ops
