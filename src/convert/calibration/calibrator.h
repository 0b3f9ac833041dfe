// Finds out, a layer at a time, what inputs a model's matrices see on some texts.
#pragma once

#include <map>
#include <variant>

#include "backend/cpu/calibration/error_feedback.h"
#include "convert/calibration/layerwise.h"

namespace kbit {

/// The same model with every matrix in floating point, under exact arithmetic.
LoadPlan before_quantizing(LoadPlan plan);

class Calibrator {
 public:
  /// `wanted` are the matrices that may be asked for, as `plan` lists them. All arguments but that
  /// must outlive it. Throws if the budget is too small.
  Calibrator(const LoadPlan& plan, ModuleReader& reader, cpu::CpuBackend& backend,
             const Windows& windows, const std::vector<ModuleId>& wanted,
             const Choice<std::uint64_t>& budget);

  /// Null if the module is not among the wanted, and otherwise valid until the next call. Layers
  /// must be asked for in their order.
  const cpu::ErrorFeedback* feedback_for(ModuleId module);
  ThreadPool& pool() { return backend_.machine().pool; }

 private:
  /// A step of LayerwiseRun.
  int layer_of(ModuleId module) const;
  /// Gathers the moments of `input`, and of as many others of its layer as fit.
  void gather(ModuleId input);

  cpu::CpuBackend& backend_;
  const LoadPlan plan_;
  /// For each layer, its wanted inputs with their widths. Matrices with one input share an entry.
  std::map<int, std::vector<std::pair<ModuleId, std::int64_t>>> inputs_;
  /// What is left for moments.
  std::uint64_t room_;
  LayerwiseRun run_;
  std::map<ModuleId, std::variant<cpu::InputMoments, cpu::ErrorFeedback>> held_;
};

/// Quantizes the modules of a plan, in its order, with their errors fed forward.
class CalibratedReader final : public ModuleReader {
 public:
  CalibratedReader(const LoadPlan& plan, cpu::CpuBackend& backend, const Windows& windows,
                   const Choice<std::uint64_t>& budget);

  const FourBitModule& four_bits(const ModulePlan& module) override;

 private:
  ModuleReader plain_;
  Calibrator calibrator_;
  FourBitModule result_;
};

/// Throws an Error unless `bytes` fit the budget.
void require_room_to_calibrate(std::uint64_t bytes, const Choice<std::uint64_t>& budget);

}  // namespace kbit
