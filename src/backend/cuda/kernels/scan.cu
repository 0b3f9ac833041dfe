#include "backend/cuda/kernels/program.h"
#include "backend/cuda/kernels/recurrent.h"
#include "backend/cuda/kernels/reduce.h"

namespace kbit::cuda {
namespace {

/// Where one head's data for one token is.
struct HeadToken {
  KBIT_DEVICE HeadToken(const ScanInput& in, std::int64_t row, int head)
      : index(row * in.shape.heads + head),
        values(index * in.shape.value_dim),
        by_head(index * 3 * in.shape.key_dim),
        row_start(row * in.shape.qkv_width()),
        q(in.query_key + 2 * (row * in.shape.key_width() + in.shape.query_column(head))),
        k(q + in.shape.key_dim) {}

  std::int64_t index;
  /// Offsets into the arrays of [tokens][heads][value_dim], into `by_head`, and into `qkv`.
  std::int64_t values;
  std::int64_t by_head;
  std::int64_t row_start;
  float* q;
  float* k;
};

KBIT_DEVICE float warp_dot(const float* a, const float* b, int count) {
  float sum = 0;
  for (int i = lane_index(); i < count; i += kWarpLanes) sum += a[i] * b[i];
  return Warp::reduce(sum, Sum());
}

/// A query's or key's length after scaling, under the delta rule.
KBIT_DEVICE float scaled_length(const ScanShape& shape, bool is_key) {
  return is_key ? 1 : 1 / sqrtf(static_cast<float>(shape.key_dim));
}

/// A column or a row of a state, spread over kScanLanes threads. A group past the last column or
/// row repeats that one and writes nothing, so that all lanes of its warp take part in the sums.
template <int Values>
class StateVector {
 public:
  KBIT_DEVICE StateVector(int vectors, int size)
      : index(lesser(static_cast<int>(flat_index() / kScanLanes), vectors - 1)),
        is_real_(flat_index() / kScanLanes < vectors),
        size_(size) {
    clear();
  }

  KBIT_DEVICE static bool warp_is_idle(int vectors) {
    return Warp::number() * (kWarpLanes / kScanLanes) >= vectors;
  }

  KBIT_DEVICE void clear() {
    KBIT_UNROLL
    for (float& value : values_) value = 0;
  }
  KBIT_DEVICE void scale(float factor) {
    each([&](float& value, int) { value *= factor; });
  }
  KBIT_DEVICE void add(const float* x, float factor) {
    each([&](float& value, int i) { value += x[i] * factor; });
  }
  KBIT_DEVICE float dot(const float* x) {
    float sum = 0;
    each([&](float& value, int i) { sum += value * x[i]; });
    return reduce_lanes<kScanLanes>(sum, Sum());
  }
  /// These two take the start of the whole state.
  KBIT_DEVICE void load(const float* state) {
    if (is_real_) add(state + index * size_, 1);
  }
  KBIT_DEVICE void save(float* state) {
    if (is_real_) each([&](float& value, int i) { state[index * size_ + i] = value; });
  }
  /// Writes this vector's entry of a result.
  KBIT_DEVICE void put(float* result, float value) const {
    if (is_real_ && thread_index() % kScanLanes == 0) result[index] = value;
  }

  int index;

 private:
  template <class Visitor>
  KBIT_DEVICE void each(const Visitor& visit) {
    KBIT_UNROLL
    for (int n = 0; n < Values; ++n) {
      const int i = n * kScanLanes + thread_index() % kScanLanes;
      if (i < size_) visit(values_[n], i);
    }
  }

  bool is_real_;
  int size_;
  float values_[Values];
};

KBIT_DEVICE void prepare_scan(const PrepareScan& a) {
  const ScanInput& in = a.input;
  const ScanShape& shape = in.shape;
  const std::int64_t row = Warp::number() / shape.heads;
  const auto head = static_cast<int>(Warp::number() % shape.heads);
  if (row >= in.tokens) return;
  const HeadToken token(in, row, head);
  for (int part = 0; part < 2 && head % (shape.heads / shape.key_heads) == 0; ++part) {
    const float* x = in.qkv + token.row_start + shape.query_column(head) + part * shape.key_width();
    const float factor = in.delta_rule ? scaled_length(shape, part == 1) /
                                             sqrtf(warp_dot(x, x, shape.key_dim) + kScanEpsilon)
                                       : 1;
    for (int i = lane_index(); i < shape.key_dim; i += kWarpLanes)
      token.q[part * shape.key_dim + i] = x[i] * factor;
  }
  if (lane_index() != 0) return;
  const float* gates = a.gates + row * shape.heads * (in.delta_rule ? 2 : 1) + head;
  const float input = gates[in.delta_rule ? shape.heads : 0] + a.step_bias[head];
  const float small = expf(-fabsf(input));
  const float softplus = greater(input, 0.0F) + log1pf(small);
  const float step = lesser(greater(softplus, a.min_step), a.max_step);
  in.coefficients[token.index] = {expf(-expf(in.log_rate[head]) * step),
                                  in.delta_rule ? 1 / (1 + expf(-gates[0])) : step,
                                  step == softplus ? (input > 0 ? 1 : small) / (1 + small) : 0};
}

template <int Values>
KBIT_DEVICE void scan_columns(const ScanColumns& a) {
  const ScanInput& in = a.input;
  const ScanShape& shape = in.shape;
  if (StateVector<Values>::warp_is_idle(shape.value_dim)) return;
  const int head = block_index().y;
  const RecurrentRows sequence = in.states.sequences[block_index().z];
  const auto state_in = [&](int slot) {
    return in.states.slots + slot * in.states.slot_step + head * shape.head_floats();
  };
  const float skip = in.skip != nullptr ? in.skip[head] : 0;
  StateVector<Values> s(shape.value_dim, shape.key_dim);
  if (sequence.slot != kNoSlot) s.load(state_in(sequence.slot));
  for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
    const HeadToken token(in, row, head);
    const ScanCoefficients c = in.coefficients[token.index];
    const float value = in.qkv[token.row_start + shape.value_column(head) + s.index];
    s.scale(c.decay);
    const float error = in.delta_rule ? value - s.dot(token.k) : value;
    s.add(token.k, c.beta * error);
    if (a.errors != nullptr) s.put(a.errors + token.values, error);
    if (a.y == nullptr) continue;
    s.put(a.y + token.values, s.dot(token.q) + skip * value);
    if (in.states.saves[row] != kNoSlot) s.save(state_in(in.states.saves[row]));
  }
}

template <int Values>
KBIT_DEVICE void scan_columns_backward(const ScanColumnsBackward& a) {
  const ScanInput& in = a.input;
  const ScanGradients& g = a.gradients;
  if (StateVector<Values>::warp_is_idle(in.shape.value_dim)) return;
  const RecurrentRows sequence = in.states.sequences[block_index().z];
  StateVector<Values> d(in.shape.value_dim, in.shape.key_dim);
  for (int row = sequence.first_row + sequence.rows - 1; row >= sequence.first_row; --row) {
    const HeadToken token(in, row, block_index().y);
    const ScanCoefficients c = in.coefficients[token.index];
    d.add(token.q, g.dy[token.values + d.index]);
    const float du = d.dot(token.k);
    d.put(g.du + token.values, du);
    if (in.delta_rule) d.add(token.k, -c.beta * du);
    d.scale(c.decay);
  }
}

template <int Values>
KBIT_DEVICE void scan_rows_backward(const ScanRowsBackward& a) {
  const ScanInput& in = a.input;
  const ScanGradients& g = a.gradients;
  const int keys = in.shape.key_dim;
  if (StateVector<Values>::warp_is_idle(keys)) return;
  const RecurrentRows sequence = in.states.sequences[block_index().z];
  StateVector<Values> s(keys, in.shape.value_dim);
  for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
    const HeadToken token(in, row, block_index().y);
    const ScanCoefficients c = in.coefficients[token.index];
    s.scale(c.decay);
    s.put(g.by_head + token.by_head + keys,
          in.delta_rule ? -c.beta * s.dot(g.du + token.values) : 0);
    s.add(g.errors + token.values, c.beta * token.k[s.index]);
    s.put(g.by_head + token.by_head, s.dot(g.dy + token.values));
  }
  // The same registers now hold a row of D.
  s.clear();
  for (int row = sequence.first_row + sequence.rows - 1; row >= sequence.first_row; --row) {
    const HeadToken token(in, row, block_index().y);
    const ScanCoefficients c = in.coefficients[token.index];
    s.add(g.dy + token.values, token.q[s.index]);
    s.put(g.by_head + token.by_head + 2 * keys, c.beta * s.dot(g.errors + token.values));
    if (in.delta_rule) s.add(g.du + token.values, -c.beta * token.k[s.index]);
    s.scale(c.decay);
  }
}

KBIT_DEVICE void scan_gates_backward(const ScanGatesBackward& a) {
  const ScanInput& in = a.input;
  const ScanShape& shape = in.shape;
  const ScanGradients& g = a.gradients;
  const auto head = static_cast<int>(Warp::number());
  if (head >= shape.heads) return;
  const RecurrentRows sequence = in.states.sequences[block_index().y];
  const float rate = expf(in.log_rate[head]);
  const float skip = in.skip != nullptr ? in.skip[head] : 0;
  float d_log_decay = 0;
  for (int row = sequence.first_row + sequence.rows - 1; row >= sequence.first_row; --row) {
    const HeadToken token(in, row, head);
    const ScanCoefficients c = in.coefficients[token.index];
    const float* dq = g.by_head + token.by_head;
    float own = 0;
    for (int i = lane_index(); i < shape.key_dim; i += kWarpLanes)
      own += token.q[i] * dq[i] + token.k[i] * (dq[shape.key_dim + i] - dq[2 * shape.key_dim + i]);
    d_log_decay += Warp::reduce(own, Sum());
    const float* du = g.du + token.values;
    const float d_beta = warp_dot(du, g.errors + token.values, shape.value_dim);
    float* dv = g.d_qkv + token.row_start + shape.value_column(head);
    for (int j = lane_index(); j < shape.value_dim; j += kWarpLanes)
      dv[j] = c.beta * du[j] + skip * g.dy[token.values + j];
    if (lane_index() != 0) continue;
    if (in.delta_rule) {
      float* d_gates = g.d_gates + std::int64_t{row} * 2 * shape.heads + head;
      d_gates[0] = d_beta * c.beta * (1 - c.beta);
      d_gates[shape.heads] = -rate * d_log_decay * c.step_slope;
    } else {
      g.d_gates[token.index] = (d_beta - rate * d_log_decay) * c.step_slope;
    }
  }
}

KBIT_DEVICE void scan_query_key_backward(const ScanQueryKeyBackward& a) {
  const ScanInput& in = a.input;
  const ScanShape& shape = in.shape;
  const int keys = shape.key_dim;
  const std::int64_t row = Warp::number() / (2 * shape.key_heads);
  if (row >= in.tokens) return;
  const auto vector = static_cast<int>(Warp::number() % (2 * shape.key_heads));
  const bool is_key = vector >= shape.key_heads;
  const int sharing = shape.heads / shape.key_heads;
  const HeadToken token(in, row, vector % shape.key_heads * sharing);
  const float* x = in.qkv + token.row_start + vector * keys;
  float* dx = a.gradients.d_qkv + token.row_start + vector * keys;
  for (int i = lane_index(); i < keys; i += kWarpLanes) {
    float sum = 0;
    for (int head = 0; head < sharing; ++head) {
      const float* own = a.gradients.by_head + token.by_head + head * 3 * keys + i;
      sum += is_key ? own[keys] + own[2 * keys] : own[0];
    }
    dx[i] = sum;
  }
  if (!in.delta_rule) return;
  const float squares = warp_dot(x, x, keys) + kScanEpsilon;
  const float along = warp_dot(x, dx, keys) / squares;
  const float factor = scaled_length(shape, is_key) / sqrtf(squares);
  for (int i = lane_index(); i < keys; i += kWarpLanes) dx[i] = factor * (dx[i] - along * x[i]);
}

template <int Values>
void add_sweeps(KernelTable& table) {
  add_kernel<scan_columns<Values>>(table, Values);
  add_kernel<scan_columns_backward<Values>>(table, Values);
  add_kernel<scan_rows_backward<Values>>(table, Values);
}

}  // namespace

void add_scan_kernels(KernelTable& table) {
  add_kernel<prepare_scan>(table);
  add_sweeps<kScanSmall>(table);
  add_sweeps<kScanMedium>(table);
  add_sweeps<kScanLarge>(table);
  add_kernel<scan_gates_backward>(table);
  add_kernel<scan_query_key_backward>(table);
}

}  // namespace kbit::cuda
