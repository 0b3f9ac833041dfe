// Greedy choice that reads only the coarse plane of a head. The coarse logits bound the true ones,
// and only the strips that could hold the best token are multiplied in full.
#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/prepared_input.h"

namespace kbit::cpu {
namespace {

/// A token's share in what its coarse logits can miss.
struct TokenReach {
  /// Of the values that were rounded.
  float length;
  /// The sum of the outliers' magnitudes.
  float outliers;
};

TokenReach reach_of(std::span<const float> x, const QuantizedToken& token) {
  // Rounding to 8 bits lengthens a token by under 4%.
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

class Screening {
 public:
  Screening(Machine& machine, const CpuMatrix& head, const Tensor& hidden)
      : machine_(machine),
        head_(head),
        hidden_(hidden),
        tokens_(static_cast<int>(hidden.rows())),
        strip_rows_(machine.kernels.strip_rows),
        input_(machine, hidden, {tokens_, tokens_}, nullptr, head.input) {}

  /// Replaces the coarse `logits` by the true ones, or by minus infinity where they cannot be the
  /// largest. Returns false if some are not finite.
  bool refine(const Tensor& logits) const {
    const std::int64_t strips = divide_up(head_.rows(), strip_rows_);
    const Scratch<bool> is_needed(hidden_.backend(), strips);
    std::fill_n(is_needed.at(), strips, false);
    for (int token = 0; token < tokens_; ++token) {
      if (!mark_rivals(token, logits.data<float>(token), is_needed.at())) return false;
    }
    const Scratch<std::int64_t> needed(hidden_.backend(), strips);
    std::int64_t count = 0;
    for (std::int64_t strip = 0; strip < strips; ++strip) {
      if (is_needed[strip]) needed[count++] = strip;
    }
    std::fill(logits.data<float>(), logits.data<float>(tokens_), -HUGE_VALF);
    const Scratch<float> tiles(hidden_.backend(), machine_.pool.size() * tokens_ * strip_rows_);
    machine_.pool.run(count, [&](std::int64_t i, int thread) {
      float* tile = tiles.at(thread * tokens_ * strip_rows_);
      multiply_strip(needed[i], tile);
      const std::int64_t first = needed[i] * strip_rows_;
      for (int token = 0; token < tokens_; ++token) {
        std::copy_n(tile + token * strip_rows_, std::min(strip_rows_, head_.rows() - first),
                    logits.data<float>(token) + first);
      }
    });
    return true;
  }

 private:
  void multiply_strip(std::int64_t strip, float* tile) const {
    machine_.kernels.multiply({&head_.packed, strip, 1, input_.get(), 0, tokens_, tile});
  }

  /// Marks the strips with a row that may reach the true logit of the best coarse one.
  bool mark_rivals(int token, float* logits, bool* is_needed) const {
    const Kernels& kernels = machine_.kernels;
    const std::int64_t rows = head_.rows();
    const std::int64_t favourite =
        kernels.find_at_least(logits, 0, rows, kernels.largest(logits, rows));
    const auto [length, outliers] = reach_of(
        {hidden_.data<float>(token), hidden_.data<float>(token + 1)}, input_.get()->tokens[token]);
    kernels.scale_add(head_.miss_lengths.data(), length, logits, rows, logits);
    kernels.scale_add(head_.largest_misses.data(), outliers, logits, rows, logits);
    if (!std::isfinite(kernels.largest(logits, rows))) return false;

    const Scratch<float> tile(hidden_.backend(), tokens_ * strip_rows_);
    multiply_strip(favourite / strip_rows_, tile.at());
    const float to_beat = tile[token * strip_rows_ + favourite % strip_rows_];
    for (std::int64_t row = 0; (row = kernels.find_at_least(logits, row, rows, to_beat)) < rows;) {
      is_needed[row / strip_rows_] = true;
      row = round_up(row + 1, strip_rows_);
    }
    return true;
  }

  Machine& machine_;
  const CpuMatrix& head_;
  const Tensor& hidden_;
  const int tokens_;
  const std::int64_t strip_rows_;
  const PreparedInput input_;
};

}  // namespace

std::uint64_t CpuBackend::pruned_bytes(const LmHead& head, std::int64_t requests) const {
  const auto& matrix = on_cpu(*head.weights.matrix);
  const bool can_screen = matrix.packed.layout == Layout::planes && requests > 0 &&
                          requests <= machine_.kernels.streaming_tokens && head.softcap == 0 &&
                          !head.weights.bias && !head.weights.gain;
  return can_screen ? matrix.rows() * matrix.cols() / 4 : 0;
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
  coarse.packed.layout = Layout::coarse_planes;
  coarse.input = matrix.input;
  // The pointer owns nothing, and so allocates nothing.
  const Tensor bounds = logits(hidden, {{.matrix = {std::shared_ptr<Matrix>(), &coarse}}});
  const auto zone = machine_.zone("screening");
  return Screening(machine_, matrix, hidden).refine(bounds)
             ? sample(bounds, requests)
             : Backend::select_tokens(hidden, head, requests);
}

}  // namespace kbit::cpu
