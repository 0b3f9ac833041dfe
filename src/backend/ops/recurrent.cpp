// The token-by-token forms, in double precision. A state is rounded to float32 after every token,
// so that its bits are the same whether or not it passed through a slot.
#include "backend/ops/recurrent.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/ops/host_math.h"
#include "backend/ops/scan_gates.h"

namespace kbit {
namespace {

using Doubles = std::vector<double>;

/// Calls `step(state, row)` for each token, with the `floats` values of its sequence's state.
template <class Step>
void for_each_token(Device& device, const RecurrentState& states, std::int64_t floats,
                    const Step& step) {
  const auto saves = device.download<std::int32_t>(states.saves);
  const auto slot = [&](std::int32_t index) {
    return states.slots.slice(index, 1).columns(states.first, floats);
  };
  for (const RecurrentRows& sequence : device.download<RecurrentRows>(states.sequences)) {
    std::vector<float> state(floats);
    if (sequence.slot != kNoSlot) device.read(slot(sequence.slot), state.data());
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      step(state, row);
      if (saves[row] != kNoSlot) device.write(slot(saves[row]), state.data());
    }
  }
}

/// A query or key as the recurrence takes it: x * factor.
struct ScaledHead {
  ScaledHead(const ScanParams& params, const float* raw, double length)
      : x(raw), size(params.shape.key_dim) {
    if (!params.delta_rule) return;
    inverse_squares = 1 / (host_math::dot(x, x, size) + kScanEpsilon);
    factor = length * std::sqrt(inverse_squares);
  }

  double operator[](int i) const { return x[i] * factor; }
  /// Adds the gradient of `x` to `dx`.
  void backward(const Doubles& d_scaled, float* dx) const {
    double along = 0;
    for (int i = 0; i < size; ++i) along += d_scaled[i] * x[i] * inverse_squares;
    for (int i = 0; i < size; ++i)
      dx[i] += static_cast<float>(factor * (d_scaled[i] - along * x[i]));
  }

  const float* x;
  int size;
  double factor = 1;
  double inverse_squares = 0;
};

/// One head at one token. States are [key_dim, value_dim].
struct ScanToken {
  /// The value, less what the decayed state already gives for the key under the delta rule.
  Doubles errors(const float* state) const {
    Doubles e(v, v + value_dim);
    for (int i = 0; i < k.size && delta_rule; ++i) {
      for (int j = 0; j < value_dim; ++j) e[j] -= decay * state[i * value_dim + j] * k[i];
    }
    return e;
  }

  void advance(float* state) const {
    const Doubles e = errors(state);
    for (int i = 0; i < k.size; ++i) {
      for (int j = 0; j < value_dim; ++j) {
        float& entry = state[i * value_dim + j];
        entry = static_cast<float>(decay * entry + k[i] * gate.beta() * e[j]);
      }
    }
  }

  ScaledHead q;
  ScaledHead k;
  const float* v;
  int value_dim;
  bool delta_rule;
  ScanGate gate;
  double skip;
  double decay = std::exp(static_cast<double>(gate.log_decay()));
};

class ScanInputs {
 public:
  ScanInputs(Device& device, const Tensor& qkv, const Tensor& gates, const ScanParams& params)
      : params_(params),
        qkv_(device, qkv),
        gates_(device, gates),
        log_rate_(device, params.log_rate),
        step_bias_(device, params.step_bias),
        skip_(device, params.skip) {}

  ScanToken at(std::int64_t row, int head) const {
    const ScanShape& shape = params_.shape;
    return {{params_, qkv_[row] + shape.query_column(head), 1 / std::sqrt(shape.key_dim)},
            {params_, qkv_[row] + shape.key_column(head), 1},
            qkv_[row] + shape.value_column(head),
            shape.value_dim,
            params_.delta_rule,
            {params_, log_rate_[0][head], step_bias_[0][head], gates_[row], head},
            skip_ ? skip_[0][head] : 0};
  }

 private:
  const ScanParams& params_;
  HostView<float> qkv_;
  HostView<float> gates_;
  HostView<float> log_rate_;
  HostView<float> step_bias_;
  HostView<float> skip_;
};

struct TokenGradients {
  float* q;
  float* k;
  float* v;
  float* gates;
};

/// Turns `d_state` from the gradient of the state `after` the token into that of the one `before`.
void token_backward(const ScanToken& token, const float* before, const float* after,
                    const float* dy, Doubles& d_state, const TokenGradients& out) {
  const int keys = token.k.size;
  const int values = token.value_dim;
  const double beta = token.gate.beta();
  const Doubles e = token.errors(before);
  Doubles dq(keys);
  Doubles dk(keys);
  Doubles d_write(values);
  for (int i = 0; i < keys; ++i) {
    for (int j = 0; j < values; ++j) {
      const double d = d_state[i * values + j] += token.q[i] * dy[j];
      dq[i] += static_cast<double>(after[i * values + j]) * dy[j];
      dk[i] += d * beta * e[j];
      d_write[j] += d * token.k[i];
    }
  }
  double d_beta = 0;
  for (int j = 0; j < values; ++j) {
    d_beta += d_write[j] * e[j];
    out.v[j] = static_cast<float>(beta * d_write[j] + token.skip * dy[j]);
  }
  double d_log_decay = 0;
  for (int i = 0; i < keys; ++i) {
    for (int j = 0; j < values; ++j) {
      const double decayed = token.decay * before[i * values + j];
      const double d_error = token.delta_rule ? beta * d_write[j] : 0;
      double& d = d_state[i * values + j];
      dk[i] -= decayed * d_error;
      d -= token.k[i] * d_error;
      d_log_decay += d * decayed;
      d *= token.decay;
    }
  }
  token.q.backward(dq, out.q);
  token.k.backward(dk, out.k);
  token.gate.backward(static_cast<float>(d_log_decay), static_cast<float>(d_beta), out.gates);
}

}  // namespace

Tensor RecurrentOps::causal_conv(const Tensor& x, const ConvParams& params,
                                 const RecurrentState& state) {
  const auto in = on_host(x);
  const auto weight = on_host(params.weight);
  const auto bias = on_host(params.bias);
  const auto y = on_host(temporary(DType::float32, x.rows(), x.cols()));
  const std::int64_t channels = x.cols();
  const std::int64_t floats = conv_state_floats(weight.rows(), channels);
  for_each_token(*this, state, floats, [&](std::vector<float>& window, int row) {
    window.insert(window.end(), in[row], in[row + 1]);
    for (std::int64_t c = 0; c < channels; ++c) {
      double sum = bias ? bias[0][c] : 0;
      for (std::int64_t j = 0; j < weight.rows(); ++j)
        sum += static_cast<double>(weight[j][c]) * window[j * channels + c];
      y[row][c] = static_cast<float>(host_math::activated(params.activation(), sum));
    }
    window.erase(window.begin(), window.begin() + channels);
  });
  return y.commit();
}

Tensor RecurrentOps::causal_conv_backward(const Tensor& x, const ConvParams& params,
                                          const Tensor& sequences, const Tensor& dy) {
  const auto in = on_host(x);
  const auto weight = on_host(params.weight);
  const auto bias = on_host(params.bias);
  const auto host_dy = on_host(dy);
  const auto dx = on_host(temporary(DType::float32, x.rows(), x.cols()));
  std::fill(dx[0], dx[x.rows()], 0.0F);
  const std::int64_t taps = weight.rows();
  for (const RecurrentRows& sequence : download<RecurrentRows>(sequences)) {
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      const std::int64_t reach = std::min<std::int64_t>(taps, row - sequence.first_row + 1);
      for (std::int64_t c = 0; c < x.cols(); ++c) {
        double sum = bias ? bias[0][c] : 0;
        for (std::int64_t back = 0; back < reach; ++back)
          sum += static_cast<double>(weight[taps - 1 - back][c]) * in[row - back][c];
        const double d =
            host_dy[row][c] * host_math::activation_derivative(params.activation(), sum);
        for (std::int64_t back = 0; back < reach; ++back)
          host_math::store(dx[row - back][c], d * weight[taps - 1 - back][c], Into::add);
      }
    }
  }
  return dx.commit();
}

Tensor RecurrentOps::scan(const Tensor& qkv, const Tensor& gates, const ScanParams& params,
                          const RecurrentState& state) {
  const ScanShape& shape = params.shape;
  const ScanInputs inputs(*this, qkv, gates, params);
  const auto y = on_host(temporary(DType::float32, qkv.rows(), shape.value_width()));
  for_each_token(*this, state, shape.state_floats(), [&](std::vector<float>& states, int row) {
    for (int head = 0; head < shape.heads; ++head) {
      const ScanToken token = inputs.at(row, head);
      float* own = states.data() + head * shape.head_floats();
      token.advance(own);
      for (int j = 0; j < shape.value_dim; ++j) {
        double sum = token.skip * token.v[j];
        for (int i = 0; i < shape.key_dim; ++i) sum += token.q[i] * own[i * shape.value_dim + j];
        y[row][head * shape.value_dim + j] = static_cast<float>(sum);
      }
    }
  });
  return y.commit();
}

std::pair<Tensor, Tensor> RecurrentOps::scan_backward(const Tensor& qkv, const Tensor& gates,
                                                      const ScanParams& params,
                                                      const Tensor& sequences, const Tensor& dy) {
  const ScanShape& shape = params.shape;
  const std::int64_t floats = shape.head_floats();
  const ScanInputs inputs(*this, qkv, gates, params);
  const auto host_dy = on_host(dy);
  const auto d_qkv = on_host(temporary(DType::float32, qkv.rows(), qkv.cols()));
  const auto d_gates = on_host(temporary(DType::float32, gates.rows(), gates.cols()));
  std::fill(d_qkv[0], d_qkv[qkv.rows()], 0.0F);
  for (const RecurrentRows& sequence : download<RecurrentRows>(sequences)) {
    for (int head = 0; head < shape.heads; ++head) {
      // The state before each token, and the one after the last.
      std::vector<float> states((sequence.rows + 1) * floats);
      const auto before = [&](int t) { return states.data() + t * floats; };
      for (int t = 0; t < sequence.rows; ++t) {
        std::copy_n(before(t), floats, before(t + 1));
        inputs.at(sequence.first_row + t, head).advance(before(t + 1));
      }
      Doubles d_state(floats);
      for (int t = sequence.rows - 1; t >= 0; --t) {
        const int row = sequence.first_row + t;
        token_backward(inputs.at(row, head), before(t), before(t + 1),
                       host_dy[row] + head * shape.value_dim, d_state,
                       {d_qkv[row] + shape.query_column(head), d_qkv[row] + shape.key_column(head),
                        d_qkv[row] + shape.value_column(head), d_gates[row]});
      }
    }
  }
  return {d_qkv.commit(), d_gates.commit()};
}

}  // namespace kbit
