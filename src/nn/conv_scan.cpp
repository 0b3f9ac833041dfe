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
  qkv = ops::causal_conv(mode.tape, qkv, conv_, slots.after(scan_.shape.state_floats()));
  return ops::scan(mode.tape, qkv, gates, scan_, slots);
}

Recurrent ConvScan::state(const ScanShape& shape, int taps) {
  return {shape.state_floats() + conv_state_floats(taps, shape.qkv_width())};
}

BlockCost ConvScan::cost(const ScanShape& shape, bool delta_rule) {
  const std::int64_t qkv = shape.qkv_width();
  const std::int64_t gates = ScanParams{shape, delta_rule}.gate_width();
  // The scan's backward pass has a gradient of the query and the key for each value head.
  const std::int64_t scan_peak =
      2 * qkv + shape.value_width() + std::int64_t{2} * shape.heads * shape.key_dim + gates;
  // Temporaries of several widths fragment the memory, by up to this much in measurements.
  const std::int64_t gaps = qkv + shape.value_width();
  return {.widest = qkv,
          // The gates are saved in float32, and so count twice.
          .saved = 2 * qkv + 2 * gates,
          .backward_peak = std::max(4 * qkv, scan_peak) + gaps,
          .work_per_token = (delta_rule ? 3 : 2) * shape.state_floats()};
}

}  // namespace kbit
