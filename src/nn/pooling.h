// Pooling turns the final hidden states of a sequence into one vector.
#pragma once

#include <vector>

#include "backend/tensor.h"

namespace kbit {

struct Pooling {
  /// In `weighted_mean`, the token at position p has the weight p + 1, as in SGPT.
  enum class Mode { last, mean, weighted_mean };

  Mode mode = Mode::last;
  /// A mean leaves out the tokens before this position.
  int first_position = 0;
  /// Whether the result is the score head's logits for the last token, and not a hidden state.
  bool applies_head = false;

  bool needs_all_tokens() const { return mode != Mode::last; }
};

/// Pools one sequence on the host. It adds the rows one by one, so the result does not depend on
/// how the sequence is chunked.
class Pooler {
 public:
  /// `rows` belong to the tokens from `position` on. Under Mode::last, only the last is given.
  void add(const Pooling& pooling, int position, const Tensor& rows);
  /// The pooled vector, divided by `scale`.
  std::vector<float> result(float scale) const;

 private:
  std::vector<double> sums_;
  double total_weight_ = 0;
};

}  // namespace kbit
