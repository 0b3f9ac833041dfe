#include "ops/ops.h"

namespace kbit::ops {

Value causal_conv(Tape& tape, const Value& x, const ConvParams& params,
                  const RecurrentState& state) {
  Value y{x.data.backend().causal_conv(x.data, params, state)};
  if (!tape.needs_grad(x)) return y;
  // Without an activation the convolution is linear, and its backward pass needs no input.
  const Tensor saved = params.silu ? tape.save(x.data) : Tensor();
  tape.record(y,
              [dx = GradientSlot(x), saved, params, sequences = state.sequences](const Tensor& dy) {
                dx.add(dy.backend().causal_conv_backward(saved ? Tape::restore(saved) : dy, params,
                                                         sequences, dy));
              });
  return y;
}

Value scan(Tape& tape, const Value& qkv, const Value& gates, const ScanParams& params,
           const RecurrentState& state) {
  Value y{qkv.data.backend().scan(qkv.data, gates.data, params, state)};
  if (!tape.needs_grad(qkv, gates)) return y;
  // The gates stay in float32, since their errors would add up along the sequence.
  tape.record(y, [d_qkv = GradientSlot(qkv), d_gates = GradientSlot(gates),
                  saved = tape.save(qkv.data, DType::float16), saved_gates = gates.data, params,
                  sequences = state.sequences](const Tensor& dy) {
    const auto gradients =
        dy.backend().scan_backward(Tape::restore(saved), saved_gates, params, sequences, dy);
    d_qkv.add(gradients.first);
    d_gates.add(gradients.second);
  });
  return y;
}

}  // namespace kbit::ops
