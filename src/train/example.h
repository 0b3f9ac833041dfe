#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kbit/tokenizer.h"

namespace kbit::train {

inline constexpr TokenId kUntrained = -100;

/// One sequence. Position i is trained to predict `labels[i + 1]`.
struct Example {
  std::vector<TokenId> ids;
  /// Each is its id, or kUntrained. The first is always kUntrained.
  std::vector<TokenId> labels;

  std::int64_t trained_tokens() const {
    return std::ssize(labels) - std::ranges::count(labels, kUntrained);
  }
};

}  // namespace kbit::train
