#include "convert/loader_limits.h"

#include <algorithm>
#include <map>

#include "base/log.h"
#include "quant/symmetric.h"

namespace kbit {
namespace {

void warn_of_experts_in_transformers(const LoadPlan& plan, Storage storage) {
  bool has_quantized = false;
  bool has_unquantized = false;
  for (const ModulePlan& module : plan.modules) {
    if (module.spec.id.expert >= 0)
      (is_quantized(module.storage) ? has_quantized : has_unquantized) = true;
  }
  const ExpertFormat& format = plan.family->experts;
  if (has_quantized && !is_symmetric(storage)) {
    log::warning(
        "transformers cannot use quantized experts, so this checkpoint is for kbit alone; with "
        "--skip-modules 'experts' it opens in both");
  } else if (has_quantized && format.saves_stacked && !format.also_loads_unstacked) {
    log::warning(
        "transformers cannot load the quantized experts of a {} model; with --skip-modules "
        "'experts' the checkpoint opens there",
        plan.family->model_type);
  } else if (has_unquantized && storage == Storage::w4a16 && !format.saves_stacked) {
    log::warning("transformers cannot load unquantized experts in a w4a16 checkpoint of a {} model",
                 plan.family->model_type);
  }
}

void warn_of_limits_in_transformers(const LoadPlan& plan, Storage storage) {
  warn_of_experts_in_transformers(plan, storage);
  if (is_symmetric(storage) && plan.family->transposed) {
    log::warning("transformers cannot load compressed-tensors into the Conv1D layers of {}",
                 plan.family->model_type);
  }
  if (plan.dtype.value != DType::float32 &&
      std::ranges::any_of(plan.modules, &ModulePlan::kept_in_fp32)) {
    log::warning(
        "transformers loads float32 modules in a {} checkpoint, but runs them only under "
        "torch.autocast; --skip-modules has no such limit",
        name_of(plan.dtype.value));
  }
}

void warn_of_limits_in_vllm(const LoadPlan& plan, const Quantization& how) {
  if (how.storage == Storage::w4a16 && how.block_size > quant::kDefaultGroupSize) {
    log::warning("vLLM's Marlin kernels have groups of 32, 64 and 128, and not of {}",
                 how.block_size);
  }
  // vLLM fuses the projections of one input, and all the experts of a layer.
  std::map<ModuleId, const ModulePlan*> by_group;
  std::map<int, const ModulePlan*> by_layer;
  for (const ModulePlan& module : plan.modules) {
    const ModuleSpec& spec = module.spec;
    if (spec.kind != ModuleKind::linear || spec.is_sensitive) continue;
    const ModulePlan*& first =
        spec.experts > 0 ? by_layer[spec.id.layer] : by_group[spec.id.sibling(-spec.group_index)];
    if (first == nullptr) first = &module;
    if (is_quantized(first->storage) == is_quantized(module.storage)) continue;
    log::warning("vLLM fuses {} with {}, and refuses a checkpoint that quantizes only one of them",
                 first->name, module.name);
    return;
  }
}

}  // namespace

void warn_of_limits_in_loaders(const LoadPlan& plan) {
  const Quantization how = plan.quantization.value_or(Quantization());
  warn_of_limits_in_transformers(plan, how.storage);
  if (is_symmetric(how.storage)) warn_of_limits_in_vllm(plan, how);
}

}  // namespace kbit
