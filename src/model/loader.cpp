#include "model/loader.h"

#include "base/progress.h"
#include "model/module_reader.h"

namespace kbit {
namespace {

std::shared_ptr<const Matrix> load_matrix(const ModulePlan& module, ModuleReader& reader,
                                          Backend& backend) {
  const MatrixFormat& format = module.format;
  if (is_four_bit(format.storage)) return backend.pack(format, reader.four_bits(module).matrix);
  if (format.storage == Storage::int8) return backend.pack(format, reader.int8(module));
  return backend.pack(format, *reader.weight(module));
}

Tensor load_table(const ModulePlan& module, ModuleReader& reader, Backend& backend) {
  const ModuleSpec& spec = module.spec;
  if (module.weight && module.stays_mapped()) {
    const StoredTensor& stored = *module.weight;
    return backend.borrow({stored.bytes.data(), stored.dtype, spec.rows, spec.cols}, stored.file);
  }
  Tensor table = backend.allocate(module.dtype, spec.rows, spec.cols);
  reader.weight(module)->for_each_band(1, [&](std::int64_t first, const HostMatrix& band) {
    backend.write(table.slice(first, band.rows), band.data);
  });
  return table;
}

/// Norms and biases are float32, whatever they were cast to first.
Tensor load_row(WeightSource& source, Backend& backend) {
  std::vector<float> values(source.cols());
  convert(source.read(0, 1).data, source.dtype(), values.data(), DType::float32, values.size());
  return backend.upload(values);
}

}  // namespace

Parameters load_parameters(const LoadPlan& plan, Backend& backend) {
  Parameters parameters;
  ModuleReader reader(backend);
  Progress progress("loading", plan.modules.size(), Progress::Unit::items);
  for (const ModulePlan& module : plan.modules) {
    const ModuleSpec& spec = module.spec;
    if (spec.kind == ModuleKind::linear) {
      parameters.matrices[spec.id] = {
          load_matrix(module, reader, backend),
          spec.has_bias ? load_row(*reader.bias(module), backend) : Tensor()};
    } else {
      parameters.tensors[spec.id] = spec.kind == ModuleKind::table
                                        ? load_table(module, reader, backend)
                                        : load_row(*reader.weight(module), backend);
    }
    progress.advance(1);
  }
  return parameters;
}

}  // namespace kbit
