// GPTQ-style calibration: collects the second moments (the Hessian) of each matrix's inputs, one
// layer at a time, and quantizes with error feedback.
#pragma once

#include <map>
#include <variant>

#include "backend/cpu/calibration/gptq.h"
#include "convert/calibration/layerwise.h"

namespace kbit {

/// The plan of the same model with every matrix unquantized, and float32 compute.
LoadPlan before_quantizing(LoadPlan plan);

class Calibrator {
 public:
  /// `wanted` lists the matrices that `feedback_for` will be asked about. All other arguments must
  /// outlive the Calibrator. Throws if the budget is too small.
  Calibrator(const LoadPlan& plan, ModuleReader& reader, cpu::CpuBackend& backend,
             const Windows& windows, const std::vector<ModuleId>& wanted,
             const Choice<std::uint64_t>& budget);

  /// Returns null if the module is not in `wanted`. The result is valid until the next call. Layers
  /// must be requested in order.
  const cpu::Gptq* feedback_for(ModuleId module);
  ThreadPool& pool() { return backend_.machine().pool; }

 private:
  /// The module's layer in the LayerwiseRun, where the LM head follows the last layer.
  int layer_of(ModuleId module) const;
  /// Gathers the moments of `input`, and of as many others of its layer as fit.
  void gather(ModuleId input);

  cpu::CpuBackend& backend_;
  const LoadPlan plan_;
  /// Matrices that read the same input map to the first of them, whose id stands for that input.
  std::map<ModuleId, ModuleId> input_of_;
  /// For each layer, its wanted inputs with their widths. Matrices with one input share an entry.
  std::map<int, std::vector<std::pair<ModuleId, std::int64_t>>> inputs_;
  /// The memory that is left for input moments.
  std::uint64_t room_;
  LayerwiseRun run_;
  std::map<ModuleId, std::variant<cpu::Hessian, cpu::Gptq>> held_;
};

/// Quantizes the modules of a plan, in its order, with GPTQ's error feedback.
class CalibratedReader final : public ModuleReader {
 public:
  CalibratedReader(const LoadPlan& plan, cpu::CpuBackend& backend, const Windows& windows,
                   const Choice<std::uint64_t>& budget);

  std::shared_ptr<const quant::QuantizedSource> quantized(const ModulePlan& module) override;
  const FourBitModule& four_bits(const ModulePlan& module) override;

 private:
  ModuleReader plain_;
  Calibrator calibrator_;
  FourBitModule result_;
};

/// Throws an Error unless `bytes` fit the budget.
void require_room_to_calibrate(std::uint64_t bytes, const Choice<std::uint64_t>& budget);

}  // namespace kbit
