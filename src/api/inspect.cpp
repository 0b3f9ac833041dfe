#include "api/planning.h"
#include "base/log.h"
#include "base/machine.h"
#include "kbit/checkpoint.h"
#include "model/memory_plan.h"

namespace kbit {

Inspection inspect(const std::string& model, const LoadOptions& options) {
  const OpenedModel opened(model, options, Policy(options));
  const bool from_config = opened.needs_download();
  const LoadPlan plan = from_config ? opened.plan_from_config() : opened.plan();
  if (from_config) {
    log::info("note: the weights are not downloaded, so this follows config.json alone");
    for (const std::string& warning : plan.warnings) log::warning("{}", warning);
  }
  const MemoryEstimate memory =
      plan_memory(plan, *opened.backend, options, memory_budget(options.max_memory)).estimate;

  Inspection result{.model = opened.describe(plan, memory), .memory = memory};
  std::int64_t quantized_weights = 0;
  for (const ModulePlan& module : plan.modules) {
    const ModuleSpec& spec = module.spec;
    const std::uint64_t bytes = plan.saved_bytes(module);
    result.modules.push_back(
        {.name = module.name,
         .shape = spec.kind == ModuleKind::norm ? std::vector{spec.cols}
                                                : std::vector{spec.rows, spec.cols},
         .storage = std::string(name_of(module.format.storage)),
         .reason = bytes > 0 ? module.reason : module.reason + "; tied to the embedding",
         .bytes = bytes});
    result.bytes += bytes;
    if (is_quantized(module.format.storage)) {
      quantized_weights += spec.rows * spec.cols;
    } else {
      result.unquantized_bytes += bytes;
    }
  }
  const auto bits = [](std::uint64_t bytes, std::int64_t weights) {
    return weights > 0 ? 8 * static_cast<double>(bytes) / static_cast<double>(weights) : 0;
  };
  result.bits_per_weight = bits(result.bytes, plan.parameters());
  result.bits_per_quantized_weight =
      bits(result.bytes - result.unquantized_bytes, quantized_weights);
  return result;
}

}  // namespace kbit
