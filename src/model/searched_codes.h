#pragma once

#include "base/thread_pool.h"
#include "model/plan.h"

namespace kbit {

namespace cpu {
class ErrorFeedback;
}

/// Quantizes a module with searched scales. It reads `source` twice, since the codes are chosen
/// once nesting has rounded the scales. `feedback` may be null.
void encode_by_search(const ModulePlan& module, WeightSource& source, ThreadPool& pool,
                      const cpu::ErrorFeedback* feedback, FourBitModule& result);

}  // namespace kbit
