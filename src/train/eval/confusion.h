// A classifier's confusion matrix, and the metrics that follow from it.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

namespace kbit::train {

class Confusion {
 public:
  /// Counts a row of the class `label`, whose prediction is the first of its largest logits.
  /// Returns whether that is right.
  bool add(int label, std::span<const float> logits);

  double accuracy() const;
  /// The macro F1 score: the mean of 2·TP / (2·TP + FP + FN) over the classes that occur as a label
  /// or as a prediction, as in scikit-learn.
  double macro_f1() const;
  /// Returns the counts as [label][prediction].
  std::vector<std::vector<std::int64_t>> matrix(int classes) const;

 private:
  /// The counts by label and prediction. It is sparse, since there may be thousands of classes.
  std::map<std::pair<int, int>, std::int64_t> counts_;
};

}  // namespace kbit::train
