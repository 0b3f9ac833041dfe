#include "base/log.h"
#include "kbit/checkpoint.h"
#include "runtime/memory_fit.h"

namespace kbit {

Inspection inspect(const std::string& model, const LoadOptions& options) {
  OpenedModel opened(model, options, QuantPolicy(options));
  if (opened.needs_download()) {
    log::info("note: the weights are not downloaded, so this follows config.json alone");
  } else {
    opened.read_headers();
  }
  const LoadPlan plan = opened.plan();
  log_warnings(plan);
  const MemoryEstimate memory =
      plan_memory(plan, *opened.backend, opened.options, opened.budget()).estimate;

  Inspection result{.model = opened.describe(plan, memory), .memory = memory};
  if (!memory.fits()) result.remedy = find_remedy(opened, opened.options, memory);
  std::int64_t quantized_weights = 0;
  for (const ModulePlan& module : plan.modules) {
    const ModuleSpec& spec = module.spec;
    const std::uint64_t bytes = plan.saved_bytes(module);
    std::string reason = module.reason;
    if (bytes == 0) reason += "; tied to the embedding";
    if (is_held_as_int8(module.format, *opened.backend)) {
      reason += spell_options("; held in 8 bits under --compute-dtype auto");
    }
    result.modules.push_back(
        {.name = module.name,
         .shape = spec.is_matrix() ? std::vector{spec.rows, spec.cols} : module.stored_shape(),
         .storage = std::string(name_of(module.storage)),
         .reason = reason,
         .bytes = bytes});
    result.bytes += bytes;
    if (is_quantized(module.storage)) {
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
