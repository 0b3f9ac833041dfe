#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "kbit/model.h"

namespace kbit {

/// Accumulates KL(theirs ‖ ours), top-1 agreement and their perplexity over rows of logits.
class KlDivergence {
 public:
  void add(std::span<const float> theirs, std::span<const float> ours, TokenId target) {
    const auto their_top = std::ranges::max_element(theirs);
    const auto our_top = std::ranges::max_element(ours);
    double their_total = 0;
    double our_total = 0;
    double weighted = 0;
    for (size_t i = 0; i < ours.size(); ++i) {
      const float their_score = theirs[i] - *their_top;
      const float our_score = ours[i] - *our_top;
      const double probability = std::exp(their_score);
      their_total += probability;
      our_total += std::exp(our_score);
      weighted += probability * (their_score - our_score);
    }
    kl_ += weighted / their_total + std::log(our_total / their_total);
    loss_ += std::log(their_total) - (theirs[target] - *their_top);
    agreed_ += their_top - theirs.begin() == our_top - ours.begin() ? 1 : 0;
    ++rows_;
  }

  Comparison result() const {
    return {.perplexity = std::exp(loss_ / rows_),
            .kl = kl_ / rows_,
            .top1_agreement = agreed_ / rows_};
  }

 private:
  double kl_ = 0;
  double loss_ = 0;
  double agreed_ = 0;
  double rows_ = 0;
};

}  // namespace kbit
