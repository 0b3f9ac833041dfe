// Pruned argmax: exact greedy decoding that reads only the 6-bit plane of most of the LM head. By
// Cauchy-Schwarz, for a row w with coarse weights c:
//
//   x · w ≤ x · c + ‖x without outliers‖₂ · ‖w - c‖₂ + ‖outliers of x‖₁ · max |w - c|
//
// Only the panels with a row whose bound reaches the true logit of the coarse argmax are multiplied
// in full, so the token is always the one that the whole head gives. A softcap keeps the order of
// the logits, except that its rounding can tie or swap close ones, so those are multiplied too.
#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/prepared_input.h"

namespace kbit::cpu {
namespace {

/// The norms of a token's activations that bound the error of its coarse logits.
struct TokenNorms {
  /// The L2 norm of the values that were quantized.
  float length;
  /// The sum of the outliers' magnitudes.
  float outliers;
};

TokenNorms norms_of(std::span<const float> x, const QuantizedToken& token) {
  // Quantizing to 8 bits raises a token's norm by under 4%.
  constexpr double kMargin = 1.05;
  double squares = 0;
  double outliers = 0;
  const Outlier* next = token.outliers;
  for (std::int64_t col = 0; col < std::ssize(x); ++col) {
    const double value = x[col];
    if (next != token.outliers + token.outlier_count && next->column == col) {
      outliers += std::fabs(value);
      ++next;
    } else {
      squares += value * value;
    }
  }
  // Values that are next to zero are rounded more coarsely.
  squares += 1e-74 * static_cast<double>(x.size());
  return {static_cast<float>(kMargin * std::sqrt(squares)), static_cast<float>(kMargin * outliers)};
}

/// A logit below the result cannot reach `logit` once both have passed through the softcap.
float least_rival(float logit, float softcap) {
  if (softcap == 0) return logit;
  // This is many times the error of the kernels' tanh.
  constexpr double kMargin = 1e-5;
  const double squeezed = std::tanh(static_cast<double>(logit) / softcap) - kMargin;
  return squeezed <= -1 ? -HUGE_VALF : static_cast<float>(softcap * std::atanh(squeezed));
}

class PrunedArgmax {
 public:
  PrunedArgmax(Machine& machine, const CpuMatrix& head, float softcap, const Tensor& hidden)
      : machine_(machine),
        head_(head),
        softcap_(softcap),
        hidden_(hidden),
        tokens_(static_cast<int>(hidden.rows())),
        panel_rows_(machine.kernels.panel_rows),
        input_(machine, hidden, {tokens_, tokens_}, nullptr, head.input) {}

  /// Replaces the coarse `logits` by the true ones, or by minus infinity where they cannot be the
  /// largest. Returns false if some are not finite.
  bool refine(const Tensor& logits) const {
    const std::int64_t panels = divide_up(head_.rows(), panel_rows_);
    const Scratch<bool> is_needed(hidden_.backend(), panels);
    std::fill_n(is_needed.at(), panels, false);
    for (int token = 0; token < tokens_; ++token) {
      if (!mark_candidates(token, logits.data<float>(token), is_needed.at())) return false;
    }
    const Scratch<std::int64_t> needed(hidden_.backend(), panels);
    std::int64_t count = 0;
    for (std::int64_t panel = 0; panel < panels; ++panel) {
      if (is_needed[panel]) needed[count++] = panel;
    }
    std::fill(logits.data<float>(), logits.data<float>(tokens_), -HUGE_VALF);
    const Scratch<float> tiles(hidden_.backend(), machine_.pool.size() * tokens_ * panel_rows_);
    machine_.pool.run(count, [&](std::int64_t i, int thread) {
      float* tile = tiles.at(thread * tokens_ * panel_rows_);
      multiply_panel(needed[i], tile);
      const std::int64_t first = needed[i] * panel_rows_;
      for (int token = 0; token < tokens_; ++token) {
        machine_.kernels.apply_epilogue({.y = {tile + token * panel_rows_},
                                         .softcap = softcap_,
                                         .out = logits.data<float>(token) + first,
                                         .count = std::min(panel_rows_, head_.rows() - first)});
      }
    });
    return true;
  }

 private:
  void multiply_panel(std::int64_t panel, float* tile) const {
    machine_.kernels.matmul({&head_.packed, panel, 1, input_.get(), 0, tokens_, tile});
  }

  /// Marks the panels with a row that may reach the true logit of the coarse argmax.
  bool mark_candidates(int token, float* logits, bool* is_needed) const {
    const Kernels& kernels = machine_.kernels;
    const std::int64_t rows = head_.rows();
    const std::int64_t coarse_best =
        kernels.find_at_least(logits, 0, rows, kernels.largest(logits, rows));
    const auto [length, outliers] = norms_of(
        {hidden_.data<float>(token), hidden_.data<float>(token + 1)}, input_.get()->tokens[token]);
    kernels.scale_add(head_.error_norms.data(), length, logits, rows, logits);
    kernels.scale_add(head_.max_errors.data(), outliers, logits, rows, logits);
    if (!std::isfinite(kernels.largest(logits, rows))) return false;

    const Scratch<float> tile(hidden_.backend(), tokens_ * panel_rows_);
    multiply_panel(coarse_best / panel_rows_, tile.at());
    const float to_beat =
        least_rival(tile[token * panel_rows_ + coarse_best % panel_rows_], softcap_);
    for (std::int64_t row = 0; (row = kernels.find_at_least(logits, row, rows, to_beat)) < rows;) {
      is_needed[row / panel_rows_] = true;
      row = round_up(row + 1, panel_rows_);
    }
    return true;
  }

  Machine& machine_;
  const CpuMatrix& head_;
  const float softcap_;
  const Tensor& hidden_;
  const int tokens_;
  const std::int64_t panel_rows_;
  const PreparedInput input_;
};

}  // namespace

std::uint64_t CpuBackend::pruned_bytes(const LmHead& head, std::int64_t requests) const {
  const auto& matrix = on_cpu(*head.weights.matrix);
  const bool can_prune = matrix.packed.layout == Layout::bit_planes && requests > 0 &&
                         requests <= machine_.kernels.gemv_tokens && !head.weights.bias &&
                         !head.weights.gain;
  return can_prune ? matrix.rows() * matrix.cols() / 4 : 0;
}

Tensor CpuBackend::select_tokens(const Tensor& hidden, const LmHead& head,
                                 std::span<const SampleRequest> requests) {
  const auto& matrix = on_cpu(*head.weights.matrix);
  const auto takes_largest = [](const SampleRequest& request) {
    return request.sampling.temperature == 0 && request.sampling.repetition_penalty == 1;
  };
  if (pruned_bytes(head, hidden.rows()) == 0 || !std::ranges::all_of(requests, takes_largest))
    return Backend::select_tokens(hidden, head, requests);

  CpuMatrix coarse(matrix.format());
  coarse.packed = matrix.packed;
  coarse.packed.layout = Layout::coarse_plane;
  coarse.input = matrix.input;
  // The pointer owns nothing, and so allocates nothing.
  const Tensor bounds = logits(hidden, {{.matrix = {std::shared_ptr<Matrix>(), &coarse}}});
  const auto zone = machine_.zone("pruned argmax");
  return PrunedArgmax(machine_, matrix, head.softcap, hidden).refine(bounds)
             ? sample(bounds, requests)
             : Backend::select_tokens(hidden, head, requests);
}

}  // namespace kbit::cpu
