#include <utility>
#include <vector>

#include "ops/ops.h"

namespace kbit::ops {
namespace {

/// `x` is absent if the convolution has no activation.
Tensor conv_gradient(const Tensor& x, const ConvParams& params, const Tensor& sequences,
                     std::span<const UnsharedPart> parts, const Tensor& dy) {
  Backend& backend = dy.backend();
  if (parts.empty()) return backend.causal_conv_backward(x ? x : dy, params, sequences, dy);
  Tensor dx;
  for (const UnsharedPart& part : parts) {
    part.add_gradient(
        conv_gradient(x ? part.gather(x) : x, params, part.state.sequences, {}, part.spread(dy)),
        dy.rows(), dx);
  }
  return dx;
}

std::pair<Tensor, Tensor> scan_gradients(const Tensor& qkv, const Tensor& gates,
                                         const ScanParams& params, const Tensor& sequences,
                                         std::span<const UnsharedPart> parts, const Tensor& dy) {
  Backend& backend = dy.backend();
  if (parts.empty()) return backend.scan_backward(qkv, gates, params, sequences, dy);
  std::pair<Tensor, Tensor> sums;
  for (const UnsharedPart& part : parts) {
    const auto whole = backend.scan_backward(part.gather(qkv), part.gather(gates), params,
                                             part.state.sequences, part.spread(dy));
    part.add_gradient(whole.first, dy.rows(), sums.first);
    part.add_gradient(whole.second, dy.rows(), sums.second);
  }
  return sums;
}

}  // namespace

Value causal_conv(Tape& tape, const Value& x, const ConvParams& params, const RecurrentState& state,
                  std::span<const UnsharedPart> parts) {
  Backend& backend = x.data.backend();
  const auto on_part = [&](const UnsharedPart& part) {
    return backend.causal_conv(part.gather(x.data), params, part.state);
  };
  Value y{parts.empty() ? backend.causal_conv(x.data, params, state)
                        : mix_unshared(parts, on_part)};
  if (!tape.needs_grad(x)) return y;
  // Without an activation the convolution is linear, and its backward pass needs no input.
  const Tensor saved = params.silu ? tape.save(x.data) : Tensor();
  tape.record(y, [dx = GradientSlot(x), saved, params, sequences = state.sequences,
                  kept = std::vector(parts.begin(), parts.end())](const Tensor& dy) {
    dx.add(conv_gradient(saved ? Tape::restore(saved) : saved, params, sequences, kept, dy));
  });
  return y;
}

Value scan(Tape& tape, const Value& qkv, const Value& gates, const ScanParams& params,
           const RecurrentState& state, std::span<const UnsharedPart> parts) {
  Backend& backend = qkv.data.backend();
  const auto on_part = [&](const UnsharedPart& part) {
    return backend.scan(part.gather(qkv.data), part.gather(gates.data), params, part.state);
  };
  Value y{parts.empty() ? backend.scan(qkv.data, gates.data, params, state)
                        : mix_unshared(parts, on_part)};
  if (!tape.needs_grad(qkv, gates)) return y;
  // The gates stay in float32, since their errors would add up along the sequence.
  tape.record(y, [d_qkv = GradientSlot(qkv), d_gates = GradientSlot(gates),
                  saved = tape.save(qkv.data, DType::float16), saved_gates = gates.data, params,
                  sequences = state.sequences,
                  kept = std::vector(parts.begin(), parts.end())](const Tensor& dy) {
    const auto gradients =
        scan_gradients(Tape::restore(saved), saved_gates, params, sequences, kept, dy);
    d_qkv.add(gradients.first);
    d_gates.add(gradients.second);
  });
  return y;
}

}  // namespace kbit::ops
