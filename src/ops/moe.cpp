#include "ops/moe.h"

namespace kbit::ops {

TopK moe_route(Tape& tape, const Value& logits, const RouterParams& params,
               const RouterTensors& tensors) {
  const Routing routing = logits.data.backend().moe_route(logits.data, params, tensors);
  TopK chosen{routing.experts, {routing.weights}};
  if (!tape.needs_grad(logits)) return chosen;
  tape.record(chosen.weights, [logits, routing, params](const Tensor& dy) {
    GradientSlot(logits).add(dy.backend().moe_route_backward(logits.data, params, routing, dy));
  });
  return chosen;
}

Value grouped_linear(Tape& tape, const Value& x, const Tensor& choices,
                     std::span<const std::vector<Weights>> groups,
                     std::span<const GroupedLora> updates) {
  Backend& backend = x.data.backend();
  Value y{backend.grouped_linear(x.data, choices, groups, {})};
  backend.add_grouped_lora(x.data, choices, updates, y.data);
  if (!tape.is_on() || (updates.empty() && !x.requires_grad())) return y;
  tape.record(y, [dx = GradientSlot(x), input_rows = x.requires_grad() ? x.data.rows() : 0,
                  saved = updates.empty() ? Tensor() : tape.save(x.data), choices, groups,
                  factors = std::vector(updates.begin(), updates.end())](const Tensor& dy) {
    dx.add(dy.backend().grouped_linear_backward(dy, choices, groups, factors, Tape::restore(saved),
                                                input_rows));
  });
  return y;
}

Value clamped_swiglu(Tape& tape, const Value& y, const ClampedSwiglu& params) {
  Value out{y.data.backend().clamped_swiglu(y.data, params)};
  if (!tape.needs_grad(y)) return out;
  tape.record(out, [dx = GradientSlot(y), saved = tape.save(y.data), params](const Tensor& dy) {
    dx.add(dy.backend().clamped_swiglu_backward(Tape::restore(saved), params, dy));
  });
  return out;
}

Value moe_combine(Tape& tape, const Value& y, const Value& weights, const Value& residual) {
  Value combined{y.data.backend().moe_combine(y.data, weights.data, residual.data)};
  if (!tape.needs_grad(y, weights, residual)) return combined;
  tape.record(combined, [dx = GradientSlot(y), d_residual = GradientSlot(residual),
                         saved = tape.save(y.data), weights](const Tensor& dy) {
    const auto [d_rows, d_weights] =
        dy.backend().moe_combine_backward(Tape::restore(saved), weights.data, dy);
    dx.add(d_rows);
    GradientSlot(weights).add(d_weights);
    d_residual.add(dy);
  });
  return combined;
}

}  // namespace kbit::ops
