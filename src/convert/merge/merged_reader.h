// Base plus adapter, in the form that the saver takes.
#pragma once

#include "convert/merge/merger.h"

namespace kbit {

/// Reads the modules of the plan that is being saved, which gives each its type or its format.
class MergedReader final : public ModuleReader {
 public:
  MergedReader(Merger& merger, Backend& backend)
      : ModuleReader(backend), merger_(merger), unchanged_(backend) {}

  std::unique_ptr<WeightSource> weight(const ModulePlan& module) override;
  std::unique_ptr<WeightSource> stored_weight(const ModulePlan& module) override;
  std::unique_ptr<WeightSource> bias(const ModulePlan& module) override;
  std::shared_ptr<const quant::QuantizedSource> quantized(const ModulePlan& module) override;
  const FourBitModule& four_bits(const ModulePlan& module) override;
  const quant::Int8Matrix& int8(const ModulePlan& module) override;

  /// The metrics of all modules read so far.
  const MergeMetrics& metrics() const { return metrics_; }

 private:
  /// Whether the base has the module in the same format.
  bool has_grid_of_base(const ModulePlan& module) const;
  /// Whether the base's quantized codes can be copied unchanged.
  bool keeps_codes(const ModulePlan& module) const;
  const FourBitModule& requantize(const ModulePlan& module);
  /// Adds the metrics of a stored matrix, which the given function dequantizes.
  void measure(const ModulePlan& module, const MergedMatrix::Store& decode);

  Merger& merger_;
  ModuleReader unchanged_;
  MergeMetrics metrics_;
  FourBitModule on_base_grid_;
  std::vector<std::byte> bias_;
};

/// Estimates, from a sample of the merged weights, the drift that rounding them to `dtype` would
/// add.
double estimate_rounding_drift(Merger& merger, DType dtype);

}  // namespace kbit
