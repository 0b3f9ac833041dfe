// What all attention kernels share: finding a sequence, computing a score, and the online softmax.
#pragma once

#include "backend/cuda/kernels/activations.h"
#include "backend/cuda/kernels/attention.h"

namespace kbit::cuda {

/// The last sequence whose `start(number)` is at most `place`.
template <class Start>
KBIT_DEVICE int find_sequence(const AttentionTask& task, int place, const Start& start) {
  int low = 0;
  for (int high = task.sequence_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (start(middle) <= place ? low : high) = middle;
  }
  return low;
}

KBIT_DEVICE SequenceRows sequence_of_token(const AttentionTask& task, int token) {
  return task
      .sequences[find_sequence(task, token, [&](int s) { return task.sequences[s].first_row; })];
}

KBIT_DEVICE float slope_of(const AttentionTask& task, int head) {
  return task.slopes != nullptr ? task.slopes[head] : 0;
}

/// The score in base 2, or -infinity for a masked key. The derivative is that of the base-e score
/// with respect to q · k.
KBIT_DEVICE WithDerivative score_of(const AttentionTask& task, float product, int distance,
                                    float slope) {
  const WithDerivative score = apply_softcap(product * task.scale, task.softcap);
  const bool is_seen = distance >= 0 && (task.window == 0 || distance < task.window);
  return {is_seen ? (score.value - slope * static_cast<float>(distance)) * kLog2E : -HUGE_VALF,
          score.derivative * task.scale};
}

/// Whether the scores at all of these distances are just q · k times a constant.
KBIT_DEVICE bool are_scores_plain(const AttentionTask& task, int least, int most) {
  return task.softcap == 0 && task.slopes == nullptr && least >= 0 &&
         (task.window == 0 || most < task.window);
}

/// The running maximum of an online softmax (Milakov and Gimelshein, 2018). Sums are kept relative
/// to it.
class OnlineSoftmax {
 public:
  /// Raises the maximum, and returns the factor that rescales the sums so far.
  KBIT_DEVICE float raise(float score) {
    const float before = top_;
    top_ = fmaxf(top_, score);
    return quick_exp2(before - top_);
  }
  KBIT_DEVICE float probability(float score) const { return quick_exp2(score - top_); }
  KBIT_DEVICE float log_of(float total) const { return top_ + log2f(total); }

 private:
  float top_ = -1e30F;
};

/// Adds a head's sink, if it has one, to the `total` of a finished softmax. Returns the factor that
/// rescales the other sums.
KBIT_DEVICE float add_sink(const AttentionTask& task, int head, OnlineSoftmax& top, float& total) {
  if (task.sinks == nullptr) return 1;
  const float score = task.sinks[head] * kLog2E;
  const float rescale_by = top.raise(score);
  total = total * rescale_by + top.probability(score);
  return rescale_by;
}

}  // namespace kbit::cuda
