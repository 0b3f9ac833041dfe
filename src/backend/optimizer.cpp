#include "backend/optimizer.h"

#include "quant/dynamic_map.h"

namespace kbit {

int moment_count(UpdateRule rule) {
  if (rule == UpdateRule::sgd) return 0;
  if (rule == UpdateRule::ademamix) return 3;
  return rule == UpdateRule::adamw ? 2 : 1;
}

const quant::DynamicMap& moment_map(UpdateRule rule, int moment) {
  // RMSprop's squares would suit the unsigned map too, but bitsandbytes gives them the signed one.
  const bool is_adam = rule == UpdateRule::adamw || rule == UpdateRule::ademamix;
  return is_adam && moment == 1 ? quant::DynamicMap::unsigned_map()
                                : quant::DynamicMap::signed_map();
}

std::int64_t state_row_bytes(UpdateRule rule, bool eight_bit) {
  const std::int64_t bytes = eight_bit ? sizeof(MomentCodes) : kStateBlock * sizeof(float);
  return moment_count(rule) * bytes;
}

}  // namespace kbit
