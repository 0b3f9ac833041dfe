#include "model/loader.h"

#include <cmath>
#include <numeric>

#include "base/progress.h"
#include "model/module_reader.h"

namespace kbit {
namespace {

/// Norms and biases are float32, whatever they were cast to first.
std::vector<float> read_row(WeightSource& source) {
  std::vector<float> values(source.cols());
  convert(source.read(0, 1).data, source.dtype(), values.data(), DType::float32, values.size());
  return values;
}

// Each calls `visit` with every row of a matrix, as floats.

template <class Visitor>
void for_each_row(const quant::FourBitMatrix& matrix, std::span<float> row, const Visitor& visit) {
  for (std::int64_t i = 0; i < matrix.rows; ++i, visit())
    quant::decode(matrix, i * matrix.cols, row);
}

template <class Visitor>
void for_each_row(const quant::Int8Matrix& matrix, std::span<float> row, const Visitor& visit) {
  for (std::int64_t i = 0; i < matrix.rows; ++i, visit()) quant::decode_row(matrix, i, row);
}

template <class Visitor>
void for_each_row(WeightSource& source, std::span<float> row, const Visitor& visit) {
  source.for_each_band(1, [&](std::int64_t, const HostMatrix& band) {
    for (std::int64_t i = 0; i < band.rows; ++i, visit())
      convert(band.row(i), band.dtype, row.data(), DType::float32, row.size());
  });
}

/// What scales each row to a length of 1. Scaling the weights themselves would round them.
template <class Source>
std::vector<float> inverse_lengths(Source& source, std::int64_t cols) {
  std::vector<float> row(cols);
  std::vector<float> inverses;
  for_each_row(source, row, [&] {
    const float length =
        std::sqrt(std::transform_reduce(row.begin(), row.end(), row.begin(), 0.0F));
    inverses.push_back(1 / std::max(length, 1e-12F));
  });
  return inverses;
}

/// A fused matrix is quantized whole, and only then cut into its parts.
void load_linear(const ModulePlan& module, bool unit_rows, ModuleReader& reader, Backend& backend,
                 Parameters& parameters) {
  const Tensor bias =
      module.spec.has_bias ? backend.upload(read_row(*reader.bias(module))) : Tensor();
  const auto load_parts = [&](auto& source, const auto& pack) {
    const Tensor gain =
        unit_rows ? backend.upload(inverse_lengths(source, module.spec.cols)) : Tensor();
    MatrixFormat format = module.format;
    std::int64_t first = 0;
    for (const ModuleSpec& part : module.parts) {
      format.rows = part.rows;
      const auto own = [&](const Tensor& row) { return row ? row.columns(first, part.rows) : row; };
      parameters.matrices[part.id] = {pack(format, source, first), own(bias), own(gain)};
      first += part.rows;
    }
  };
  const auto pack_codes = [&](const MatrixFormat& format, const auto& codes, std::int64_t first) {
    return backend.pack(format, codes, first);
  };
  if (is_four_bit(module.format.storage))
    return load_parts(reader.four_bits(module).matrix, pack_codes);
  if (module.format.storage == Storage::int8) return load_parts(reader.int8(module), pack_codes);
  load_parts(*reader.weight(module),
             [&](const MatrixFormat& format, WeightSource& whole, std::int64_t first) {
               RowRange rows(whole, first, format.rows);
               return backend.pack(format, rows);
             });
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

Norm load_norm(const ModulePlan& module, const NormSpec& spec, ModuleReader& reader,
               Backend& backend) {
  std::vector<float> weight = read_row(*reader.weight(module));
  for (float& value : weight) value += spec.weight_offset;
  return {backend.upload(weight), spec.epsilon,
          spec.centred ? backend.upload(read_row(*reader.bias(module))) : Tensor()};
}

}  // namespace

Parameters load_parameters(const LoadPlan& plan, Backend& backend) {
  Parameters parameters;
  ModuleReader reader(backend);
  Progress progress("loading", plan.modules.size(), Progress::Unit::items);
  for (const ModulePlan& module : plan.modules) {
    const ModuleSpec& spec = module.spec;
    if (spec.kind == ModuleKind::linear) {
      const bool unit_rows = spec.id.role == Role::head && plan.spec.head.unit_rows;
      load_linear(module, unit_rows, reader, backend, parameters);
    } else if (spec.kind == ModuleKind::table) {
      parameters.tables[spec.id] = load_table(module, reader, backend);
    } else {
      parameters.norms[spec.id] = load_norm(module, plan.spec.norm, reader, backend);
    }
    progress.advance(1);
  }
  return parameters;
}

}  // namespace kbit
