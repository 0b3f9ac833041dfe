#pragma once

#include <memory>

#include "base/thread_pool.h"
#include "model/loading/plan.h"
#include "model/loading/sources.h"

namespace kbit {

/// The part of the stream that loading and saving share: read, cast, and quantize. A module without
/// tensors gets dummy weights. Each result is valid until the next of its kind.
class ModuleReader {
 public:
  explicit ModuleReader(Backend& backend) : backend_(backend) {}
  virtual ~ModuleReader() = default;

  /// For a module that is not quantized in the checkpoint.
  virtual std::unique_ptr<WeightSource> weight(const ModulePlan& module);
  /// The same, as it lies in a checkpoint.
  virtual std::unique_ptr<WeightSource> stored_weight(const ModulePlan& module);
  /// As one row.
  virtual std::unique_ptr<WeightSource> bias(const ModulePlan& module);
  virtual const FourBitModule& four_bits(const ModulePlan& module);
  virtual const quant::Int8Matrix& int8(const ModulePlan& module);

 protected:
  /// For the encoders that run on the host.
  ThreadPool& pool();

 private:
  Backend& backend_;
  std::optional<ThreadPool> pool_;
  DummyWeights dummy_;
  FourBitModule four_bits_;
  quant::Int8Matrix int8_;
};

}  // namespace kbit
