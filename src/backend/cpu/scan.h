// What the forward and backward passes of `scan` share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backend/cpu/cpu_backend.h"
#include "backend/ops/scan_gates.h"

namespace kbit::cpu {

/// Both passes take this many tokens of a head at a time.
inline constexpr int kScanChunk = 32;

/// Calls `visit(address, bytes)` for a head's query, key and value in a row of `qkv`. They are
/// short pieces of a long row, which the hardware would not prefetch.
template <class Visitor>
void for_head_pieces(const Tensor& qkv, const ScanShape& shape, std::int64_t row, int head,
                     const Visitor& visit) {
  visit(qkv.data<float>(row) + shape.query_column(head), shape.key_dim * sizeof(float));
  visit(qkv.data<float>(row) + shape.key_column(head), shape.key_dim * sizeof(float));
  visit(qkv.data<float>(row) + shape.value_column(head), shape.value_dim * sizeof(float));
}

/// Reads one head's inputs from the rows of a batch.
class ScanReader {
 public:
  ScanReader(const Kernels& kernels, const Tensor& qkv, const Tensor& gates,
             const ScanParams& params)
      : kernels_(kernels),
        qkv_(qkv),
        gates_(gates),
        params_(params),
        weights_(qkv.backend(), 2 * params.shape.key_dim) {
    // Scaling to a given length is an RMSNorm with a constant weight.
    const int size = params.shape.key_dim;
    const auto count = static_cast<float>(size);
    std::fill_n(weights_.at(), size, 1 / count);
    std::fill_n(weights_.at(size), size, 1 / std::sqrt(count));
    query_norm_ = {weights_.at(), nullptr, kScanEpsilon / count, size};
    key_norm_ = {weights_.at(size), nullptr, kScanEpsilon / count, size};
  }

  const Tensor& qkv() const { return qkv_; }
  /// These two write the vector as the recurrence takes it.
  void query(std::int64_t row, int head, float* out) const {
    scaled(qkv_.data<float>(row) + params_.shape.query_column(head), query_norm_, out);
  }
  void key(std::int64_t row, int head, float* out) const {
    scaled(qkv_.data<float>(row) + params_.shape.key_column(head), key_norm_, out);
  }
  const float* value(std::int64_t row, int head) const {
    return qkv_.data<float>(row) + params_.shape.value_column(head);
  }
  ScanGate gate(std::int64_t row, int head) const {
    return {params_, params_.log_rate.data<float>()[head], params_.step_bias.data<float>()[head],
            gates_.data<float>(row), head};
  }
  float skip(int head) const { return params_.skip ? params_.skip.data<float>()[head] : 0; }

  /// Writes the gradients of a head's query and key as stored, from those of their scaled forms.
  void query_key_backward(std::int64_t row, int head, const float* d_query, const float* d_key,
                          const Tensor& d_qkv) const {
    const auto unscale = [&](const float* d_scaled, std::int64_t column, const RowNorm& norm) {
      float* dx = d_qkv.data<float>(row) + column;
      if (params_.delta_rule)
        return kernels_.normalize_backward(qkv_.data<float>(row) + column, norm, d_scaled, dx);
      std::memcpy(dx, d_scaled, norm.count * sizeof(float));
    };
    unscale(d_query, params_.shape.query_column(head), query_norm_);
    unscale(d_key, params_.shape.key_column(head), key_norm_);
  }

 private:
  void scaled(const float* x, const RowNorm& norm, float* out) const {
    if (params_.delta_rule) {
      kernels_.normalize(x, norm, out);
    } else {
      std::memcpy(out, x, norm.count * sizeof(float));
    }
  }

  const Kernels& kernels_;
  const Tensor& qkv_;
  const Tensor& gates_;
  const ScanParams& params_;
  Scratch<float> weights_;
  RowNorm query_norm_{};
  RowNorm key_norm_{};
};

}  // namespace kbit::cpu
