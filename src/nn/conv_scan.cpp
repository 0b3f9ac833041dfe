#include "nn/conv_scan.h"

#include <algorithm>
#include <utility>

namespace kbit {

ConvScan::ConvScan(const BuildContext& context, ConvParams conv, ScanParams scan)
    : state_(context.state), conv_(std::move(conv)), scan_(std::move(scan)) {
  conv_.silu = true;
}

Value ConvScan::operator()(Value qkv, const Value& gates, const ForwardContext& context,
                           const Mode& mode) const {
  const RecurrentState slots = context.cache.recurrent(state_, context.batch);
  qkv = ops::causal_conv(mode.tape, qkv, conv_, slots.after(scan_.shape.state_floats()),
                         context.batch.unshared);
  return ops::scan(mode.tape, qkv, gates, scan_, slots, context.batch.unshared);
}

Recurrent ConvScan::state(const ScanShape& shape, int taps) {
  return {shape.state_floats() + conv_state_floats(taps, shape.qkv_width())};
}

BlockCost ConvScan::cost(const ScanShape& shape, bool delta_rule) {
  const std::int64_t qkv = shape.qkv_width();
  const std::int64_t gates = ScanParams{shape, delta_rule}.gate_width();
  const std::int64_t head_keys = std::int64_t{shape.heads} * shape.key_dim;
  // The scan's backward pass has its input, the gradient of its output, and its results.
  const std::int64_t operands = 2 * qkv + shape.value_width() + gates;
  // If heads share a key, a CPU has a gradient of the query and the key for each of them.
  const std::int64_t cpu_scan = operands + (shape.heads > shape.key_heads ? 2 * head_keys : 0);
  // A GPU always has three vectors and three coefficients for each head, two further rows of
  // values, and a prepared copy of the queries and keys.
  const std::int64_t gpu_scan =
      operands + 3 * (head_keys + shape.heads) + 2 * (shape.value_width() + shape.key_width());
  const std::int64_t peak = std::max(4 * qkv, cpu_scan);
  // Temporaries of several widths fragment the memory, by up to this much in measurements.
  const std::int64_t gaps = qkv + shape.value_width();
  return {.widest = qkv,
          // The gates are saved in float32, and so count twice.
          .saved = 2 * qkv + 2 * gates,
          .backward_peak = peak + gaps,
          .gpu_workspace = std::max(peak, gpu_scan) - peak,
          .shared_prefix_workspace = std::max(3 * qkv, operands + gates),
          .work_per_token = (delta_rule ? 3 : 2) * shape.state_floats()};
}

}  // namespace kbit
