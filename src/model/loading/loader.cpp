#include "model/loading/loader.h"

#include <cmath>

#include "base/os/repeated_pages.h"
#include "base/progress.h"
#include "model/loading/sharding.h"
#include "quant/slicing.h"

namespace kbit {
namespace {

/// The gains that scale each row to a length of 1. Scaling the weights themselves would round them.
Tensor inverse_row_norms(const Matrix& matrix, Backend& backend) {
  std::vector<float> values = backend.download<float>(backend.squared_row_norms(matrix));
  for (float& value : values) value = 1 / std::max(std::sqrt(value), 1e-12F);
  return backend.upload(values);
}

std::shared_ptr<const Matrix> pack_slice(const Slice& slice, const quant::FourBitMatrix& whole,
                                         Backend& backend) {
  if (slice.cols.count == whole.cols) return backend.pack(slice.format, whole, slice.rows.first);
  return backend.pack(slice.format, quant::slice_columns(whole, slice.cols), slice.rows.first);
}

std::shared_ptr<const Matrix> pack_slice(const Slice& slice, const quant::Int8Matrix& whole,
                                         Backend& backend) {
  if (slice.cols.count == whole.cols) return backend.pack(slice.format, whole, slice.rows.first);
  const std::int64_t padding = slice.format.cols - slice.cols.count;
  return backend.pack(slice.format, quant::slice_columns(whole, slice.cols, padding),
                      slice.rows.first);
}

std::shared_ptr<const Matrix> pack_slice(const Slice& slice, WeightSource& whole,
                                         Backend& backend) {
  RowRange rows(whole, slice.rows.first, slice.rows.count);
  ColumnRange part(rows, slice.cols.first, slice.cols.count);
  return backend.pack(slice.format, part);
}

/// A matrix is quantized whole, and only then split into its fused parts and this rank's shards.
void load_linear(const LoadPlan& plan, const ModulePlan& module, ModuleReader& reader,
                 Backend& backend, Parameters& parameters) {
  const bool normalize_rows =
      module.spec.id.name == ModuleName::head && plan.spec.head.normalize_rows;
  const Tensor bias =
      module.spec.has_bias ? backend.upload(read_all(*reader.bias(module))) : Tensor();
  const auto load_parts = [&](auto& whole) {
    for (const Slice& slice : slices_of(plan, module)) {
      const std::shared_ptr<const Matrix> matrix = pack_slice(slice, whole, backend);
      if (module.spec.sharding.is_row_parallel()) parameters.row_parallel.insert(slice.id);
      parameters.matrices[slice.id] = {
          matrix, slice.has_bias ? bias.columns(slice.rows.first, slice.rows.count) : Tensor(),
          normalize_rows ? inverse_row_norms(*matrix, backend) : Tensor()};
    }
  };
  if (is_four_bit(module.format.storage)) return load_parts(reader.four_bits(module).matrix);
  if (module.format.storage == Storage::int8) return load_parts(reader.int8(module));
  load_parts(*reader.weight(module));
}

/// A random embedding that repeats a few pages, so that it takes no more memory than a mapped one.
Tensor dummy_embedding(const ModulePlan& module, ModuleReader& reader, Backend& backend) {
  constexpr size_t kBlockBytes = 1 << 22;
  const ModuleSpec& spec = module.spec;
  const size_t row_bytes = spec.cols * size_of(module.dtype);
  const size_t block_bytes = std::min(kBlockBytes, spec.rows * row_bytes);
  const auto rows = static_cast<std::int64_t>((block_bytes + row_bytes - 1) / row_bytes);
  const auto source = reader.weight(module);
  const auto memory =
      repeated_pages({source->read(0, rows).data, block_bytes}, spec.rows * row_bytes);
  return backend.borrow({memory.get(), module.dtype, spec.rows, spec.cols}, memory);
}

Tensor load_embedding(const ModulePlan& module, ModuleReader& reader, Backend& backend) {
  const ModuleSpec& spec = module.spec;
  if (!module.weight) return dummy_embedding(module, reader, backend);
  if (module.stays_mapped()) {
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
  std::vector<float> weight = read_all(*reader.weight(module));
  for (float& value : weight) value += spec.weight_offset;
  return {backend.upload(weight), spec.epsilon,
          spec.layer_norm ? backend.upload(read_all(*reader.bias(module))) : Tensor()};
}

}  // namespace

void load_module(const LoadPlan& plan, const ModulePlan& module, ModuleReader& reader,
                 Backend& backend, Parameters& parameters) {
  const ModuleSpec& spec = module.spec;
  if (spec.kind == ModuleKind::linear) {
    load_linear(plan, module, reader, backend, parameters);
  } else if (spec.kind == ModuleKind::embedding) {
    parameters.embeddings[spec.id] = load_embedding(module, reader, backend);
    if (module.weight && module.stays_mapped() && backend.capabilities().host_memory) {
      const StoredTensor& stored = *module.weight;
      parameters.embedding_files[spec.id] = {
          stored.file, {stored.bytes.data(), stored.dtype, spec.rows, spec.cols}};
    }
  } else {
    parameters.norms[spec.id] = load_norm(module, plan.spec.norm, reader, backend);
  }
}

Parameters load_parameters(const LoadPlan& plan, Backend& backend) {
  Parameters parameters;
  ModuleReader reader(backend);
  Progress progress("loading", plan.modules.size(), Progress::Unit::items);
  for (const ModulePlan& module : plan.modules) {
    load_module(plan, module, reader, backend, parameters);
    progress.advance(1);
  }
  plan.require_unchanged_files();
  return parameters;
}

}  // namespace kbit
