// A model's scores on each row, from which its figures and their paired differences follow.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kbit/figure.h"
#include "train/data/dataset.h"
#include "train/eval/statistics.h"

namespace kbit::train {

/// One kind of score, for each example of a data set.
struct Series {
  std::string name;
  /// Rows with the same key are paired, since two models need not keep the same rows.
  std::vector<std::uint64_t> keys;
  std::vector<RowSum> rows;
  bool is_lower_better = false;
};

/// Returns a unique key for each example. With Dataset::prompts, it does not depend on the
/// tokenizer or on other rows. Otherwise it depends only on the example's place.
std::vector<std::uint64_t> example_keys(const Dataset& data);

/// Returns a figure for each of `all`, with its difference from the series of the same name in
/// `baseline`, if they have rows in common.
std::vector<Figure> figures_of(std::span<const Series> all, std::span<const Series> baseline = {});

}  // namespace kbit::train
