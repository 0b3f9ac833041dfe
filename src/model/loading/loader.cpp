#include "model/loading/loader.h"

#include <cmath>
#include <span>
#include <vector>

#include "base/os/repeated_pages.h"
#include "base/progress.h"
#include "model/loading/absorbed_heads.h"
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

std::shared_ptr<const Matrix> pack_slice(const Slice& slice, const quant::QuantizedSource& whole,
                                         Backend& backend) {
  return backend.pack(slice.format,
                      quant::SlicedMatrix(whole, slice.rows, slice.cols, slice.format.scheme));
}

std::shared_ptr<const Matrix> pack_slice(const Slice& slice, const quant::Int8Matrix& whole,
                                         Backend& backend) {
  if (slice.rows.size() == 1 && slice.cols.count == whole.cols)
    return backend.pack(slice.format, whole, slice.rows[0].first);
  const std::int64_t padding = slice.format.cols - slice.cols.count;
  return backend.pack(slice.format, quant::slice(whole, slice.rows, slice.cols, padding), 0);
}

std::shared_ptr<const Matrix> pack_slice(const Slice& slice, WeightSource& whole,
                                         Backend& backend) {
  SlicedSource part(whole, slice.rows, slice.cols);
  return backend.pack(slice.format, part);
}

/// Every rank reads the whole bias, even if it keeps none, since dummy weights depend on all that
/// was read before them.
std::vector<float> read_bias(const ModulePlan& module, ModuleReader& reader) {
  return module.spec.has_bias ? read_all(*reader.bias(module)) : std::vector<float>();
}

/// The bias of a slice's rows, if it has one.
Tensor load_bias(const std::vector<float>& all, const Slice& slice, Backend& backend) {
  if (!slice.has_bias) return {};
  std::vector<float> own;
  for (const Range& run : slice.rows)
    own.insert(own.end(), all.begin() + run.first, all.begin() + run.end());
  return backend.upload(own);
}

/// For a small module, which is read whole for the same reason as a bias.
std::vector<float> read_slice(const ModulePlan& module, const Slice& slice, ModuleReader& reader) {
  const std::vector<float> all = read_all(*reader.weight(module));
  MemorySource whole(
      {std::as_bytes(std::span(all)).data(), DType::float32, module.spec.rows, module.spec.cols});
  SlicedSource part(whole, slice.rows, slice.cols);
  return read_all(part);
}

/// A matrix is quantized whole, and only then split into its fused parts and this rank's shards.
void load_linear(const LoadPlan& plan, const ModulePlan& module, ModuleReader& reader,
                 Backend& backend, Parameters& parameters) {
  const bool normalize_rows =
      module.spec.id.name == ModuleName::head && plan.spec.head.normalize_rows;
  const std::vector<float> bias = read_bias(module, reader);
  const auto load_parts = [&](auto& whole) {
    for (const Slice& slice : slices_of(plan, module)) {
      const std::shared_ptr<const Matrix> matrix = pack_slice(slice, whole, backend);
      if (module.spec.sharding.is_row_parallel()) parameters.row_parallel.insert(slice.id);
      parameters.matrices[slice.id] = {
          matrix, load_bias(bias, slice, backend),
          normalize_rows ? inverse_row_norms(*matrix, backend) : Tensor()};
      if (module.spec.absorbed_key_dim == 0) continue;
      parameters.absorbed[slice.id] = pack_absorbed_heads(
          module.spec, slice, matrix,
          [&](const Slice& head) { return pack_slice(head, whole, backend); }, backend);
    }
  };
  if (module.storage == Storage::int8) return load_parts(reader.int8(module));
  if (!is_quantized(module.storage)) return load_parts(*reader.weight(module));
  const std::shared_ptr<const quant::QuantizedSource> source = reader.quantized(module);
  load_parts(*source);
  // A shard may have left pages of the other ranks' rows resident.
  source->page_out({0, source->rows()});
}

/// A random embedding that repeats a few pages, so that it takes no more memory than a mapped one.
EmbeddingFile dummy_embedding(const ModulePlan& module, ModuleReader& reader) {
  constexpr size_t kBlockBytes = 1 << 22;
  const ModuleSpec& spec = module.spec;
  const size_t row_bytes = spec.cols * size_of(module.dtype);
  const size_t block_bytes = std::min(kBlockBytes, spec.rows * row_bytes);
  const auto rows = static_cast<std::int64_t>((block_bytes + row_bytes - 1) / row_bytes);
  const auto source = reader.weight(module);
  const auto memory =
      repeated_pages({source->read(0, rows).data, block_bytes}, spec.rows * row_bytes);
  return {nullptr, {memory.get(), module.dtype, spec.rows, spec.cols}, memory};
}

EmbeddingFile mapped_embedding(const ModulePlan& module) {
  const StoredTensor& stored = *module.weight;
  return {stored.file, {stored.bytes.data(), stored.dtype, module.spec.rows, module.spec.cols}};
}

Tensor resident_embedding(const ModulePlan& module, ModuleReader& reader, Backend& backend) {
  const ModuleSpec& spec = module.spec;
  Tensor table = backend.allocate(module.dtype, spec.rows, spec.cols);
  reader.weight(module)->for_each_band(1, [&](std::int64_t first, const HostMatrix& band) {
    backend.write(table.slice(first, band.rows), band.data);
  });
  return table;
}

void load_embedding(const ModulePlan& module, ModuleReader& reader, Backend& backend,
                    Parameters& parameters) {
  Tensor& table = parameters.embeddings[module.spec.id];
  if (module.quantized) {
    parameters.embedding_files[module.spec.id] = {.file = module.quantized->codes().file,
                                                  .quantized = module.quantized};
    return;
  }
  if (!module.stays_mapped()) {
    table = resident_embedding(module, reader, backend);
    return;
  }
  const EmbeddingFile rows =
      module.weight ? mapped_embedding(module) : dummy_embedding(module, reader);
  const bool has_host_memory = backend.capabilities().host_memory;
  if (has_host_memory || !module.spec.stays_on_host)
    table = backend.borrow(rows.rows, module.weight ? rows.file : rows.dummy);
  if (!table || (has_host_memory && module.weight))
    parameters.embedding_files[module.spec.id] = rows;
}

void load_norm(const LoadPlan& plan, const ModulePlan& module, ModuleReader& reader,
               Backend& backend, Parameters& parameters) {
  const ModuleSpec& spec = module.spec;
  std::vector<float> weight = read_slice(module, slices_of(plan, module).front(), reader);
  const float offset = plan.spec.norm.weight_offset_of(spec.id.name);
  for (float& value : weight) value += offset;
  parameters.norms[spec.id] = {
      backend.upload(weight), plan.spec.norm.epsilon_of(spec.id.name),
      spec.has_bias ? backend.upload(read_all(*reader.bias(module))) : Tensor()};
  if (spec.norm_groups > 0) parameters.norm_shards[spec.id] = norm_shard_of(plan, spec);
}

ConvParams load_convolution(const ModulePlan& module, const Slice& slice, ModuleReader& reader,
                            Backend& backend) {
  const Tensor by_channel = backend.upload(read_slice(module, slice, reader), slice.format.rows);
  return {backend.transposed_copy(by_channel),
          load_bias(read_bias(module, reader), slice, backend)};
}

}  // namespace

void load_module(const LoadPlan& plan, const ModulePlan& module, ModuleReader& reader,
                 Backend& backend, Parameters& parameters) {
  const ModuleSpec& spec = module.spec;
  parameters.backend = &backend;
  switch (spec.kind) {
    case ModuleKind::linear:
      return load_linear(plan, module, reader, backend, parameters);
    case ModuleKind::norm:
      return load_norm(plan, module, reader, backend, parameters);
    case ModuleKind::raw:
      parameters.raw[spec.id] =
          backend.upload(read_slice(module, slices_of(plan, module).front(), reader));
      return;
    case ModuleKind::convolution:
      parameters.convolutions[spec.id] =
          load_convolution(module, slices_of(plan, module).front(), reader, backend);
      return;
    case ModuleKind::embedding:
      return load_embedding(module, reader, backend, parameters);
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
