#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/thread_pool.h"
#include "model/loading/plan.h"
#include "model/loading/sources.h"

namespace kbit {

/// Reads, casts and quantizes modules, for both loading and saving. A module without tensors gets
/// dummy weights. A result is valid until the next call of the same method.
class ModuleReader {
 public:
  explicit ModuleReader(Backend& backend) : backend_(backend) {}
  virtual ~ModuleReader() = default;

  /// The weight, as [outputs, inputs], before kbit quantizes it. A module that is quantized in the
  /// checkpoint is dequantized.
  virtual std::unique_ptr<WeightSource> weight(const ModulePlan& module);
  /// That weight in the checkpoint's own layout, which may be transposed.
  virtual std::unique_ptr<WeightSource> stored_weight(const ModulePlan& module);
  /// The bias, as one row.
  virtual std::unique_ptr<WeightSource> bias(const ModulePlan& module);
  /// The codes and scales of a module with any quantized storage but LLM.int8.
  virtual std::shared_ptr<const quant::QuantizedSource> quantized(const ModulePlan& module);
  /// These two give bitsandbytes' types in its own layout.
  virtual const FourBitModule& four_bits(const ModulePlan& module);
  virtual const quant::Int8Matrix& int8(const ModulePlan& module);

 protected:
  /// The threads for the quantization methods that run on the host.
  ThreadPool& pool();

 private:
  Backend& backend_;
  std::optional<ThreadPool> pool_;
  DummyWeights dummy_;
  /// The dummy weight of a norm or a raw tensor.
  std::vector<std::byte> ones_;
  FourBitModule four_bits_;
  quant::Int8Matrix int8_;
};

}  // namespace kbit
