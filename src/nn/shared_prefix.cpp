#include "nn/shared_prefix.h"

#include <algorithm>
#include <optional>

namespace kbit {

int shared_prefix_length(const DecoderSpec& spec, std::span<const TokenId> trunk,
                         std::span<const TokenId> sequence, int limit) {
  const std::optional<int> threshold = spec.switch_length();
  if (threshold && (std::ssize(trunk) > *threshold) != (std::ssize(sequence) > *threshold))
    return 0;
  const auto common = std::ranges::mismatch(trunk, sequence).in1 - trunk.begin();
  return std::min(limit, static_cast<int>(common));
}

}  // namespace kbit
