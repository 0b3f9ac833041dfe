#include "model/loader.h"

#include <memory>

#include "base/progress.h"
#include "model/sources.h"
#include "quant/nesting.h"

namespace kbit {
namespace {

class Loader {
 public:
  Loader(const LoadPlan& plan, Backend& backend)
      : plan_(plan), backend_(backend), dummy_(plan.dtype) {}

  void load(const ModulePlan& module, Parameters& parameters) {
    const ModuleSpec& spec = module.spec;
    switch (spec.kind) {
      case ModuleKind::table:
        parameters.tensors[spec.id] = table(module);
        break;
      case ModuleKind::norm:
        parameters.tensors[spec.id] = vector(module.weight, spec.cols, 1);
        break;
      case ModuleKind::linear:
        parameters.matrices[spec.id] = {
            matrix(module), spec.has_bias ? vector(module.bias, spec.rows, 0) : Tensor()};
        break;
    }
  }

 private:
  std::unique_ptr<WeightSource> source_of(const ModulePlan& module) {
    const ModuleSpec& spec = module.spec;
    if (!module.weight) return std::make_unique<DummyWeights::Source>(dummy_, spec.rows, spec.cols);
    return std::make_unique<StoredSource>(*module.weight, plan_.dtype, spec.rows, spec.cols);
  }

  std::shared_ptr<const Matrix> matrix(const ModulePlan& module) {
    const MatrixFormat& format = module.format;
    if (!is_four_bit(format.storage)) return backend_.pack(format, *source_of(module));

    quantized_.storage = format.storage;
    quantized_.block_size = format.block_size;
    backend_.quantize(*source_of(module), quantized_);
    // Kernels read plain scales, so nesting only leaves them with the values that it would store.
    if (plan_.double_quant) quant::unnest(quant::nest(quantized_.scales), quantized_.scales);
    return backend_.pack(format, quantized_);
  }

  Tensor table(const ModulePlan& module) {
    const ModuleSpec& spec = module.spec;
    if (module.weight && plan_.stays_mapped(module)) {
      const StoredTensor& stored = *module.weight;
      return backend_.borrow({stored.bytes.data(), stored.dtype, spec.rows, spec.cols},
                             stored.file);
    }
    Tensor table = backend_.allocate(plan_.dtype, spec.rows, spec.cols);
    source_of(module)->for_each_band(1, [&](std::int64_t first, const HostMatrix& band) {
      backend_.write(table.slice(first, band.rows), band.data);
    });
    return table;
  }

  Tensor vector(const std::optional<StoredTensor>& stored, std::int64_t size, float dummy_value) {
    std::vector<float> values(size, dummy_value);
    if (stored) {
      StoredSource source(*stored, plan_.dtype, 1, size);
      convert(source.read(0, 1).data, plan_.dtype, values.data(), DType::float32, size);
    }
    return backend_.upload(values);
  }

  const LoadPlan& plan_;
  Backend& backend_;
  DummyWeights dummy_;
  quant::FourBitMatrix quantized_;
};

}  // namespace

Parameters load_parameters(const LoadPlan& plan, Backend& backend) {
  Parameters parameters;
  Loader loader(plan, backend);
  Progress progress("loading", plan.modules.size(), Progress::Unit::items);
  for (const ModulePlan& module : plan.modules) {
    loader.load(module, parameters);
    progress.advance(1);
  }
  return parameters;
}

}  // namespace kbit
