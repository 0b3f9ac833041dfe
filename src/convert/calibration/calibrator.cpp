#include "convert/calibration/calibrator.h"

#include <algorithm>

#include "base/strings.h"
#include "model/loading/host_quantizer.h"
#include "model/loading/memory_plan.h"

namespace kbit {
namespace {

/// The model whose activations are recorded. It is unquantized, so that they carry no quantization
/// error.
LoadPlan as_observed(LoadPlan plan) {
  plan = before_quantizing(std::move(plan));
  plan.compute = Compute::fast;
  return plan;
}

std::vector<ModuleId> calibrated_modules(const LoadPlan& plan) {
  std::vector<ModuleId> ids;
  for (const ModulePlan& module : plan.modules) {
    if (has_quant_methods(module.storage)) ids.push_back(module.spec.id);
  }
  return ids;
}

std::uint64_t room_for_moments(const LoadPlan& plan, const Backend& backend, const Windows& windows,
                               const Choice<std::uint64_t>& budget) {
  std::int64_t widest = 0;
  for (const ModulePlan& module : plan.modules) widest = std::max(widest, module.spec.cols);
  // Each thread holds seven buffers of one tile of rows.
  const std::uint64_t tiles =
      backend.info().threads * 7 * cpu::Gptq::kRows * widest * sizeof(float);
  const std::uint64_t others = program_bytes(plan, backend) + tiles + staging_bytes(plan) +
                               LayerwiseRun::bytes_for(plan, backend, windows, false);
  require_room_to_calibrate(others + cpu::Hessian::bytes_for(widest), budget);
  return budget.value - others;
}

}  // namespace

LoadPlan before_quantizing(LoadPlan plan) {
  plan.compute = Compute::float32;
  for (ModulePlan& module : plan.modules) {
    module.format = {.rows = module.spec.rows, .cols = module.spec.cols, .dtype = module.dtype};
    module.store_as(storage_of(module.dtype));
  }
  return plan;
}

void require_room_to_calibrate(std::uint64_t bytes, const Choice<std::uint64_t>& budget) {
  if (bytes <= budget.value) return;
  throw error("calibrating needs {}, but the budget is {} ({})", format_bytes(bytes),
              format_bytes(budget.value), budget.reason)
      .cure("allow more memory, or lower --calibration-tokens or --threads");
}

Calibrator::Calibrator(const LoadPlan& plan, ModuleReader& reader, cpu::CpuBackend& backend,
                       const Windows& windows, const std::vector<ModuleId>& wanted,
                       const Choice<std::uint64_t>& budget)
    : backend_(backend),
      plan_(as_observed(plan)),
      room_(room_for_moments(plan_, backend, windows, budget)),
      run_(plan_, reader, backend, windows) {
  std::map<ModuleId, std::int64_t> widths;
  for (const ModulePlan& module : plan.modules) {
    const ModuleSpec& spec = module.spec;
    widths[spec.id] = spec.cols;
    input_of_[spec.id] = spec.id.sibling(-spec.group_index);
  }
  for (const ModuleId id : wanted) {
    auto& inputs = inputs_[layer_of(id)];
    const std::pair input(input_of_.at(id), widths.at(id));
    if (std::ranges::count(inputs, input) == 0) inputs.push_back(input);
  }
}

int Calibrator::layer_of(ModuleId module) const {
  return module.name == ModuleName::head ? static_cast<int>(plan_.spec.layers.size())
                                         : module.layer;
}

const cpu::Gptq* Calibrator::feedback_for(ModuleId module) {
  const ModuleId input = input_of_.at(module);
  if (!held_.contains(input)) gather(input);
  const auto found = held_.find(input);
  if (found == held_.end()) return nullptr;
  if (const auto* moments = std::get_if<cpu::Hessian>(&found->second))
    found->second.emplace<cpu::Gptq>(backend_, cpu::Hessian(*moments));
  return &std::get<cpu::Gptq>(found->second);
}

void Calibrator::gather(ModuleId input) {
  const int layer = layer_of(input);
  auto inputs = inputs_[layer];
  const auto own = std::ranges::find_if(inputs, [&](const auto& in) { return in.first == input; });
  if (own == inputs.end()) return;
  held_.clear();
  KBIT_CHECK(run_.layer() <= layer);
  while (run_.layer() < layer) run_.advance();

  std::ranges::rotate(inputs, own);
  std::uint64_t bytes = 0;
  for (const auto& [id, cols] : inputs) {
    bytes += cpu::Hessian::bytes_for(cols);
    if (bytes > room_) break;
    held_.emplace(id, cpu::Hessian(cols));
  }
  const InputObserver observer = [&](ModuleId module, const Tensor& x) {
    if (const auto found = held_.find(input_of_.at(module)); found != held_.end())
      std::get<cpu::Hessian>(found->second).add(backend_, x);
  };
  held_.size() == inputs.size() ? run_.advance(&observer) : run_.observe(observer);
}

CalibratedReader::CalibratedReader(const LoadPlan& plan, cpu::CpuBackend& backend,
                                   const Windows& windows, const Choice<std::uint64_t>& budget)
    : ModuleReader(backend),
      plain_(backend),
      calibrator_(plan, plain_, backend, windows, calibrated_modules(plan), budget) {}

SharedQuantized CalibratedReader::quantized(const ModulePlan& module) {
  if (!is_symmetric(module.storage)) return ModuleReader::quantized(module);
  const cpu::Gptq* feedback = calibrator_.feedback_for(module.spec.id);
  return quantize_symmetric(module, *weight(module), calibrator_.pool(), feedback);
}

const FourBitModule& CalibratedReader::four_bits(const ModulePlan& module) {
  const cpu::Gptq* feedback = calibrator_.feedback_for(module.spec.id);
  quantize_on_host(module, *weight(module), calibrator_.pool(), feedback, result_);
  return result_;
}

}  // namespace kbit
