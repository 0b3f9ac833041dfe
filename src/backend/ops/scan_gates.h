// The scalar part of `scan`: from a head's gates to its decay and write strength, and back.
#pragma once

#include <algorithm>
#include <cmath>

#include "backend/recurrent.h"

namespace kbit {

/// One head's gates at one token. `log_rate` and `step_bias` are that head's, and `gates` is the
/// token's row.
class ScanGate {
 public:
  ScanGate() = default;
  ScanGate(const ScanParams& params, float log_rate, float step_bias, const float* gates, int head)
      : rate_(std::exp(log_rate)),
        beta_column_(params.delta_rule ? head : -1),
        step_column_(params.delta_rule ? params.shape.heads + head : head) {
    const float input = gates[step_column_] + step_bias;
    const float small = std::exp(-std::fabs(input));
    const float softplus = std::max(input, 0.0F) + std::log1p(small);
    step_ = std::clamp(softplus, params.min_step, params.max_step);
    step_slope_ = step_ == softplus ? (input > 0 ? 1 : small) / (1 + small) : 0;
    beta_ = params.delta_rule ? 1 / (1 + std::exp(-gates[beta_column_])) : step_;
  }

  float log_decay() const { return -rate_ * step_; }
  float beta() const { return beta_; }

  /// Writes this head's entries of the gradient of the token's gates.
  void backward(float d_log_decay, float d_beta, float* d_gates) const {
    const bool beta_is_step = beta_column_ < 0;
    d_gates[step_column_] = ((beta_is_step ? d_beta : 0) - rate_ * d_log_decay) * step_slope_;
    if (!beta_is_step) d_gates[beta_column_] = d_beta * beta_ * (1 - beta_);
  }

 private:
  float rate_ = 0;
  int beta_column_ = 0;
  int step_column_ = 0;
  float step_ = 0;
  float step_slope_ = 0;
  float beta_ = 0;
};

}  // namespace kbit
