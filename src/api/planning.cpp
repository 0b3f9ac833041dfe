#include "api/planning.h"

#include <utility>

#include "backend/devices.h"
#include "base/log.h"
#include "formats/weight_files.h"

namespace kbit {

OpenedModel::OpenedModel(const std::string& model, const LoadOptions& options,
                         Policy checked_policy)
    : policy(std::move(checked_policy)),
      backend(open_device(options.device, options.threads)),
      repository(Repository::open(model, options.revision)),
      config(Config::read(repository.require("config.json"))),
      architecture(config) {}

LoadPlan OpenedModel::plan() const {
  const TensorIndex tensors = policy.dummy_weights() ? TensorIndex() : read_weights(repository);
  LoadPlan plan = make_plan(architecture, policy.dummy_weights() ? nullptr : &tensors, policy);
  for (const std::string& warning : plan.warnings) log::warning("{}", warning);
  return plan;
}

bool OpenedModel::needs_download() const {
  return !policy.dummy_weights() && !weights_are_local(repository);
}

LoadPlan OpenedModel::plan_from_config() const {
  LoadPlan plan = make_plan(architecture, nullptr, policy);
  // The table will be in a file, and so can stay there.
  ModulePlan& table = plan.modules.front();
  table.weight = StoredTensor{.dtype = architecture.dtype.value_or(table.dtype)};
  return plan;
}

ModelInfo OpenedModel::describe(const LoadPlan& plan, const MemoryEstimate& memory) const {
  const DeviceInfo device = backend->info();
  const std::optional<Quantization>& how = plan.quantization;
  return {.family = plan.family,
          .quant = std::string(how ? name_of(how->storage) : "none"),
          .double_quant = how && how->double_quant,
          .dtype = std::string(name_of(plan.dtype.value)),
          .dtype_reason = plan.dtype.reason,
          .compute_dtype = std::string(name_of(plan.compute)),
          .device = device.device,
          .isa = device.isa,
          .threads = device.threads,
          .parameters = plan.parameters(),
          .memory_bytes = memory.weights,
          .context = memory.fitting_context,
          .vocab_size = plan.spec.vocab_size};
}

}  // namespace kbit
