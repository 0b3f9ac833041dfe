#include "base/log.h"
#include "kbit/checkpoint.h"
#include "model/loading/sharding.h"
#include "runtime/draft_model.h"
#include "runtime/memory_fit.h"
#include "runtime/placement_search.h"

namespace kbit {
namespace {

/// Says how a matrix is held in memory, if that is not about as it is stored.
std::string note_on_memory(const LoadPlan& plan, const ModulePlan& module, const Backend& backend) {
  if (module.spec.kind != ModuleKind::linear)
    return module.quantized ? "; each row is dequantized as it is looked up" : "";
  if (is_held_as_int8(module.format, backend))
    return spell_options("; held in 8 bits under --compute-dtype auto");
  if (!is_quantized(module.storage) || is_bitsandbytes(module.storage)) return "";
  const MatrixFormat format = slices_of(plan, module).front().format;
  if (!backend.supports(format))
    return fmt::format("; dequantized to {}", name_of(format.dense_type()));
  return backend.requantizes(format) ? "; held in 8 bits, as int8" : "";
}

/// Whether a GPU leaves the module to the CPU.
bool runs_on_host(const LoadPlan& plan, const ModulePlan& module, const Backend& backend) {
  if (backend.capabilities().host_memory) return false;
  return module.format.is_offloaded ||
         (module.spec.kind == ModuleKind::embedding && resident_bytes(plan, module, backend) == 0);
}

}  // namespace

Inspection inspect(const std::string& model, const LoadOptions& options) {
  OpenedModel opened(model, options, QuantPolicy(options));
  if (opened.needs_download()) {
    log::info("note: the weights are not downloaded, so this follows config.json alone");
  } else {
    opened.read_headers();
  }
  if (!options.draft_model.empty()) {
    DraftModel draft(opened, nullptr);
    if (!draft.needs_download()) draft.read_headers();
    draft.reserve_memory(opened);
  } else {
    place_for_inference(opened);
  }
  const LoadPlan plan = opened.plan();
  log_warnings(plan);
  const MemoryEstimate memory = plan_inference(opened, plan, opened.options).estimate;

  Inspection result{.model = opened.describe(plan, memory), .memory = memory};
  if (!memory.fits()) result.remedy = find_remedy(opened, opened.options, memory);
  std::int64_t quantized_weights = 0;
  for (const ModulePlan& module : plan.modules) {
    if (module.is_placeholder) continue;
    const ModuleSpec& spec = module.spec;
    const std::uint64_t bytes = plan.saved_bytes(module);
    std::string reason = module.reason;
    if (bytes == 0) reason += "; tied to the embedding";
    reason += note_on_memory(plan, module, *opened.backend);
    result.modules.push_back(
        {.name = module.name,
         .shape = spec.is_matrix() ? std::vector{spec.rows, spec.cols} : module.stored_shape(),
         .storage = module.storage == Storage::other ? module.type_name
                                                     : std::string(name_of(module.storage)),
         .reason = reason,
         .bytes = bytes,
         .device = runs_on_host(plan, module, *opened.backend) ? "cpu" : result.model.device});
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
