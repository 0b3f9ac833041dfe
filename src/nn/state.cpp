#include "nn/state.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"

namespace kbit {

StateGroups::StateGroups(std::span<const StateSpec> states)
    : group_of(states.size(), -1), offsets(states.size()) {
  constexpr int kUnlimited = 1 << 30;
  constexpr std::int64_t kCacheLineFloats = 16;
  for (int i = 0; i < std::ssize(states); ++i) {
    if (const auto* recurrent = std::get_if<Recurrent>(&states[i])) {
      offsets[i] = slot_floats;
      slot_floats += round_up(recurrent->floats, kCacheLineFloats);
    }
    if (const auto* shared = std::get_if<SharedKv>(&states[i])) {
      KBIT_CHECK(shared->source >= 0 && shared->source < i && group_of[shared->source] >= 0);
      group_of[i] = group_of[shared->source];
    }
    const auto* kv = std::get_if<PagedKv>(&states[i]);
    if (kv == nullptr) continue;
    const int lookback =
        kv->window == 0 ? kUnlimited : static_cast<int>(divide_up(kv->window - 1, kKvBlockTokens));
    group_of[i] = static_cast<int>(std::ranges::find(lookbacks, lookback) - lookbacks.begin());
    if (group_of[i] == size()) lookbacks.push_back(lookback);
  }
}

int peak_kv_blocks(int lookback, int length, int chunk) {
  // A chunk may start at the last token of a block.
  return static_cast<int>(std::min(divide_up(length, kKvBlockTokens),
                                   lookback + 1 + divide_up(chunk - 1, kKvBlockTokens)));
}

}  // namespace kbit
