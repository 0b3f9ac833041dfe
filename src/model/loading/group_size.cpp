#include "model/loading/group_size.h"

#include <cstdint>
#include <numeric>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "base/message.h"
#include "base/strings.h"
#include "quant/symmetric.h"

namespace kbit {

void settle_group_size(LoadPlan& plan, std::optional<int> asked) {
  std::int64_t size = asked.value_or(quant::kDefaultGroupSize);
  const ModulePlan* limit = nullptr;
  std::vector<std::string> left;
  for (ModulePlan& module : plan.modules) {
    if (module.storage != Storage::w4a16) continue;
    if (module.spec.cols % quant::kMinGroupSize != 0) {
      module.store_as(storage_of(module.dtype));
      module.reason = "no group size divides its width";
      left.push_back(module.name);
    } else if (module.spec.cols % size != 0) {
      size = std::gcd(size, module.spec.cols);
      limit = &module;
    }
  }
  if (asked && limit != nullptr) {
    throw error("--quant-block-size is {}, which does not divide the {} inputs of {}", *asked,
                limit->spec.cols, limit->name)
        .cure("use --quant-block-size {}, or leave the module out with --skip-modules", size);
  }
  for (ModulePlan& module : plan.modules) {
    if (module.storage != Storage::w4a16) continue;
    module.block_size = static_cast<int>(size);
    module.store_as(Storage::w4a16);
  }
  if (left.empty()) return;
  plan.warnings.push_back(
      fmt::format("w4a16 needs widths that are multiples of {}, so it leaves {} unquantized",
                  quant::kMinGroupSize, first_few(left)));
}

}  // namespace kbit
