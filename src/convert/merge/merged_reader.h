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
  const FourBitModule& four_bits(const ModulePlan& module) override;
  const quant::Int8Matrix& int8(const ModulePlan& module) override;

  /// Of all that has been read.
  const MergeMetrics& metrics() const { return metrics_; }

 private:
  /// Whether the base has the very codes to write.
  bool keeps_codes(const ModulePlan& module) const;
  const FourBitModule& requantize(const ModulePlan& module);
  /// Adds the fidelity of a matrix that `decode` reads back.
  void measure(const ModulePlan& module, const MergedMatrix::Store& decode);

  Merger& merger_;
  ModuleReader unchanged_;
  MergeMetrics metrics_;
  FourBitModule on_base_grid_;
  std::vector<std::byte> bias_;
};

/// About what rounding the merged weights to `dtype` would add to the drift, from a sample of them.
double estimate_rounding_drift(Merger& merger, DType dtype);

}  // namespace kbit
