#include "convert/transformers_limits.h"

#include <algorithm>

#include "base/log.h"

namespace kbit {

void warn_of_limits_in_transformers(const LoadPlan& plan) {
  const auto is_quantized_expert = [](const ModulePlan& module) {
    return module.spec.id.expert >= 0 && is_quantized(module.storage);
  };
  if (std::ranges::any_of(plan.modules, is_quantized_expert)) {
    log::warning(
        "transformers cannot use quantized experts, so this checkpoint is for kbit alone; with "
        "--skip-modules 'experts' it opens in both");
  }
  if (plan.dtype.value != DType::float32 &&
      std::ranges::any_of(plan.modules, &ModulePlan::kept_in_fp32)) {
    log::warning(
        "transformers loads float32 modules in a {} checkpoint, but runs them only under "
        "torch.autocast; --skip-modules has no such limit",
        name_of(plan.dtype.value));
  }
}

}  // namespace kbit
