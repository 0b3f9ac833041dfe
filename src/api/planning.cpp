#include "api/planning.h"

#include <utility>

#include "backend/devices.h"
#include "base/log.h"
#include "formats/weight_files.h"

namespace kbit {
namespace {

Config read_model_config(const Repository& repository) {
  if (repository.has("adapter_config.json")) {
    throw error("{} holds an adapter (adapter_config.json), and adapters are not supported yet",
                repository.name())
        .cure("merge it into its base model with PEFT, and load the result");
  }
  return Config::read(repository.require("config.json"));
}

}  // namespace

OpenedModel::OpenedModel(const std::string& model, const LoadOptions& options,
                         Policy checked_policy)
    : policy(std::move(checked_policy)),
      backend(open_device(options.device, options.threads)),
      repository(Repository::open(model, options.revision)),
      config(read_model_config(repository)),
      architecture(config, &repository) {
  for (const std::string& note : policy.notes()) log::info("note: {}", note);
}

bool OpenedModel::needs_download() const {
  return !policy.dummy_weights() && !weights_are_local(repository);
}

void OpenedModel::read_headers() {
  if (!policy.dummy_weights()) tensors = read_weights(repository);
}

LoadPlan OpenedModel::plan(const Policy& under) const {
  LoadPlan plan = make_plan(architecture, tensors ? &*tensors : nullptr, under);
  if (tensors || under.dummy_weights()) return plan;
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

void log_warnings(const LoadPlan& plan) {
  for (const std::string& warning : plan.warnings) log::warning("{}", warning);
}

}  // namespace kbit
