#include "model/loading/module_reader.h"

#include <utility>

#include "base/interrupt.h"
#include "model/loading/host_quantizer.h"

namespace kbit {

std::unique_ptr<WeightSource> ModuleReader::weight(const ModulePlan& module) {
  if (module.quantized) {
    auto exact = std::make_unique<DequantizedSource>(*module.quantized);
    if (is_quantized(module.storage) || module.dtype == DType::float32) return exact;
    return std::make_unique<CastSource>(std::move(exact), module.dtype);
  }
  if (module.transposed) return std::make_unique<TransposedSource>(stored_weight(module));
  return stored_weight(module);
}

std::unique_ptr<WeightSource> ModuleReader::stored_weight(const ModulePlan& module) {
  if (module.quantized)
    return module.transposed ? std::make_unique<TransposedSource>(weight(module)) : weight(module);
  const std::int64_t cols = module.stored_shape().back();
  const std::int64_t rows = module.spec.rows * module.spec.cols / cols;
  if (module.weight)
    return std::make_unique<StoredSource>(*module.weight, module.dtype, rows, cols);
  if (module.spec.is_vector()) {
    ones_.resize(cols * size_of(module.dtype));
    convert(std::vector<float>(cols, 1).data(), DType::float32, ones_.data(), module.dtype, cols);
    return std::make_unique<MemorySource>(HostMatrix{ones_.data(), module.dtype, 1, cols});
  }
  return std::make_unique<DummyWeights::Source>(dummy_, module.dtype, rows, cols);
}

std::unique_ptr<WeightSource> ModuleReader::bias(const ModulePlan& module) {
  const std::int64_t size = module.spec.biases();
  if (module.bias) return std::make_unique<StoredSource>(*module.bias, module.bias_dtype, 1, size);
  return std::make_unique<DummyWeights::Source>(dummy_, module.bias_dtype, 1, size);
}

std::shared_ptr<const quant::QuantizedSource> ModuleReader::quantized(const ModulePlan& module) {
  check_interrupt();
  if (is_four_bit(module.storage))
    return std::make_shared<quant::FourBitSource>(four_bits(module).matrix);
  if (module.keeps_stored_codes()) return module.quantized;
  if (is_symmetric(module.storage))
    return quantize_symmetric(module, *weight(module), pool(), nullptr);
  KBIT_CHECK(module.stored_tensor() == nullptr);
  return dummy_.quantized(module.format.scheme, module.spec.rows, module.spec.cols);
}

const FourBitModule& ModuleReader::four_bits(const ModulePlan& module) {
  check_interrupt();
  if (module.keeps_stored_codes()) {
    read_quantized(*module.quantized, four_bits_);
    return four_bits_;
  }
  const std::unique_ptr<WeightSource> source = weight(module);
  if ((module.method != QuantMethod::plain || module.has_merged_update) &&
      quantize_on_host(module, *source, pool(), nullptr, four_bits_)) {
    return four_bits_;
  }
  auto& [matrix, nested] = four_bits_;
  matrix.storage = module.storage;
  matrix.block_size = module.block_size;
  backend_.quantize(*source, matrix);
  nested.reset();
  if (module.nested)
    quant::dequantize_scales(nested.emplace(quant::double_quantize(matrix.scales)), matrix.scales);
  return four_bits_;
}

const quant::Int8Matrix& ModuleReader::int8(const ModulePlan& module) {
  check_interrupt();
  if (module.keeps_stored_codes()) {
    read_quantized(*module.quantized, int8_);
    return int8_;
  }
  const std::unique_ptr<WeightSource> source = weight(module);
  if (!module.has_merged_update || !quantize_on_host(*source, pool(), int8_))
    backend_.quantize(*source, int8_);
  return int8_;
}

ThreadPool& ModuleReader::pool() {
  return pool_ ? *pool_ : pool_.emplace(backend_.info().threads);
}

}  // namespace kbit
