// What all attention kernels share: finding a sequence, and the rules of a score.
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

/// In base 2, and -infinity for a key that the query does not see. The slope is that of the natural
/// score by the product.
KBIT_DEVICE WithDerivative score_of(const AttentionTask& task, float product, int distance,
                                    float slope) {
  const WithDerivative score = apply_softcap(product * task.scale, task.softcap);
  const bool is_seen = distance >= 0 && (task.window == 0 || distance < task.window);
  return {is_seen ? (score.value - slope * static_cast<float>(distance)) * kLog2E : -HUGE_VALF,
          score.derivative * task.scale};
}

/// Whether scores at all of these distances are just their products times a constant.
KBIT_DEVICE bool are_scores_plain(const AttentionTask& task, int least, int most) {
  return task.softcap == 0 && task.slopes == nullptr && least >= 0 &&
         (task.window == 0 || most < task.window);
}

/// The largest score of a softmax so far. Its sums are kept relative to that.
class OnlineSoftmax {
 public:
  /// Gives what the sums so far must be multiplied by.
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

}  // namespace kbit::cuda
