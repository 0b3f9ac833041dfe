#include "nn/state.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace kbit {

StateGroups::StateGroups(std::span<const StateSpec> states) : group_of(states.size(), -1) {
  constexpr int kUnlimited = 1 << 30;
  for (size_t i = 0; i < states.size(); ++i) {
    has_recurrent = has_recurrent || std::holds_alternative<Recurrent>(states[i]);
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
