// Makes Python callables into reward functions.
#pragma once

#include "kbit/reward.h"
#include "python/bindings.h"
#include "python/work.h"

namespace kbit::python {

/// Adds the RewardFunction objects of python/kbit/_rewards.py to `options`. They and `work` must
/// outlive its use. An exception in one of them interrupts `work`, which then raises it.
void add_reward_functions(MetricOptions& options, const nb::list& functions, Work& work);

}  // namespace kbit::python
