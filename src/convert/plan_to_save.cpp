#include "convert/plan_to_save.h"

#include <algorithm>

#include "base/log.h"
#include "base/message.h"

namespace kbit {

LoadPlan plan_to_save(const OpenedModel& opened) {
  LoadPlan loaded = opened.plan();
  if (!loaded.format || !loaded.quantization) return loaded;
  const Storage stored = loaded.quantization->storage;
  const bool has_quantized_embedding =
      std::ranges::any_of(loaded.modules, [](const ModulePlan& module) {
        return module.spec.kind == ModuleKind::embedding && module.quantized;
      });
  const bool is_writable = stored != Storage::other && !has_quantized_embedding;
  const bool stays_bitsandbytes =
      is_bitsandbytes(stored) &&
      !is_symmetric(opened.policy.quantization().value_or(Quantization()).storage);
  if (is_writable && (stays_bitsandbytes || loaded.overruled.empty())) return loaded;
  for (const auto& [part, tensors] : loaded.towers) {
    if (!loaded.has_quantized_modules(tensors)) continue;
    throw error("the {} of {} is quantized, and kbit cannot convert it to another format", part,
                opened.repository.name())
        .cure("use the model that it was made from");
  }
  return opened.plan(opened.policy, StoredModules::dequantize);
}

void warn_of_second_quantization(const OpenedModel& opened, const LoadPlan& plan) {
  const auto is_requantized = [](const ModulePlan& module) {
    return module.quantized && is_quantized(module.storage) && !module.keeps_stored_codes();
  };
  if (std::ranges::none_of(plan.modules, is_requantized)) return;
  log::warning(
      "{} is already quantized ({}), and the errors of quantizing it again to {} add to its own; "
      "the unquantized model{} would give a better result",
      opened.repository.name(), plan.format->name(), plan.quant_name(),
      opened.adapter_plan ? spell_options(", as MODEL with --adapter,") : "");
}

}  // namespace kbit
