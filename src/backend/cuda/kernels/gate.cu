#include "backend/cuda/kernels/activations.h"
#include "backend/cuda/kernels/gate.h"
#include "backend/cuda/kernels/program.h"

namespace kbit::cuda {
namespace {

KBIT_DEVICE void apply_gate(const ApplyGate& a) {
  const std::int64_t i = flat_index();
  if (i < a.count) a.y[i] = a.x[i] * activated(a.activation, a.gates[i / a.run]).value;
}

template <int Lanes>
KBIT_DEVICE void gate_gradient(const GateGradient& a) {
  const std::int64_t gate = flat_index() / Lanes;
  if (gate >= a.count) return;
  const int lane = thread_index() % Lanes;
  float sum = 0;
  for (int i = lane; i < a.run; i += Lanes) sum += a.x[gate * a.run + i] * a.dy[gate * a.run + i];
  sum = reduce_lanes<Lanes>(sum, Sum());
  if (lane == 0) a.d_gates[gate] = sum * activated(a.activation, a.gates[gate]).derivative;
}

KBIT_DEVICE void gather_columns(const GatherColumns& a) {
  const std::int64_t i = flat_index();
  const std::int64_t row = i / a.gathered_cols;
  if (row >= a.rows) return;
  const int column = a.columns[i % a.gathered_cols];
  float* whole = a.whole + row * a.whole_cols;
  if (!a.scatters) {
    a.gathered[i] = column < 0 ? 0 : whole[column];
  } else if (column >= 0) {
    whole[column] = a.gathered[i];
  }
}

}  // namespace

void add_gate_kernels(KernelTable& table) {
  add_kernel<apply_gate>(table);
  add_kernel<gate_gradient<kWarpLanes>>(table);
  add_kernel<gate_gradient<1>>(table, kThreadForEachGate);
  add_kernel<gather_columns>(table);
}

}  // namespace kbit::cuda
