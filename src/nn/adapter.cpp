// What is derived from an adapter's values once, rather than in every forward pass: packed LoRA
// factors, the tables of the experts' factors, and DoRA's norms.
#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>

#include "nn/embedding.h"
#include "nn/linear.h"

namespace kbit {
namespace {

/// Returns a · Wᵀ for a base weight whose transpose, [inputs, outputs], has the rows that
/// `gather(indices)` gives. Also sets `base_squared_norms`.
template <class Gather>
Tensor a_times_rows(Lora& lora, const Gather& gather) {
  constexpr std::int64_t kRows = 1024;
  Backend& backend = lora.a.data.backend();
  const std::int64_t inputs = lora.a.data.cols();
  const std::int64_t outputs = lora.b.data.rows();
  Tensor result = backend.temporary(DType::float32, lora.a.data.rows(), outputs);
  lora.base_squared_norms = backend.upload(std::vector<float>(outputs));
  for (std::int64_t first = 0; first < inputs; first += kRows) {
    std::vector<std::int32_t> indices(std::min(kRows, inputs - first));
    std::iota(indices.begin(), indices.end(), first);
    const Tensor rows = gather(backend.upload(indices));
    backend.matmul({lora.a.data, first, rows.rows()}, rows, 1, result,
                   first == 0 ? Into::replace : Into::add);
    backend.copy(ops::column_sums(backend.multiply(rows, rows)), lora.base_squared_norms,
                 Into::add);
  }
  return result;
}

Tensor a_times_table(Lora& lora, const Tensor& table) {
  return a_times_rows(
      lora, [&](const Tensor& indices) { return table.backend().gather_rows(table, indices); });
}

Tensor a_times_base(ModuleId id, ModuleAdapter& own, const Parameters& parameters) {
  Lora& lora = *own.lora;
  Tape off;
  if (parameters.embeddings.contains(id)) {
    if (own.weight) return a_times_table(lora, own.weight.data);
    const Embedding embedding(parameters, id);
    const auto found = parameters.embedding_files.find(id);
    if (found == parameters.embedding_files.end() || !parameters.embeddings.at(id)) {
      return a_times_rows(
          lora, [&](const Tensor& indices) { return embedding.base_rows(off, indices).data; });
    }
    // Reading a mapped table whole is faster than looking up each row.
    Tensor result = a_times_table(lora, parameters.embeddings.at(id));
    const HostMatrix& rows = found->second.rows;
    found->second.file->release({rows.data, rows.row(rows.rows)});
    return result;
  }
  if (own.weight)
    return a_times_table(lora, own.weight.data.backend().transposed_copy(own.weight.data));

  Backend& backend = lora.a.data.backend();
  std::vector<Weights> parts;
  parts.reserve(own.parts);
  for (int i = 0; i < own.parts; ++i)
    parts.push_back({parameters.matrices.at(id.sibling(i)).matrix});
  if (!lora.base_squared_norms) {
    std::vector<Value> squares;
    squares.reserve(parts.size());
    for (const Weights& part : parts) squares.push_back({backend.squared_row_norms(*part.matrix)});
    lora.base_squared_norms = ops::concat_columns(off, squares).data;
  }
  const Value input =
      Linear(parameters, {id.name}, id.layer, id.expert).input_for_frozen(off, lora.a);
  return backend.linear(input.data, parts, {});
}

/// For each row, |W + s·B·A|² = |W|² + B · (2s·A·Wᵀ + s²·A·Aᵀ·Bᵀ), which needs no matrix of W's
/// size.
void compute_dora_norms(ModuleId id, ModuleAdapter& own, const Parameters& parameters) {
  Lora& lora = *own.lora;
  const Tensor& a = lora.a.data;
  Backend& backend = a.backend();
  const Tensor b = backend.transposed_copy(lora.b.data);
  const Tensor gram = backend.temporary(DType::float32, a.rows(), a.rows());
  backend.matmul(a, View(a).transposed(), 1, gram, Into::replace);
  const Tensor terms = backend.scale_add(a_times_base(id, own, parameters), 2 * lora.scale, {});
  backend.matmul(gram, b, lora.scale * lora.scale, terms, Into::add);

  const Tensor squares =
      backend.scale_add(ops::column_sums(backend.multiply(b, terms)), 1, lora.base_squared_norms);
  if (Group* ranks = parameters.row_parallel_ranks(id)) ranks->all_reduce_sum(squares);
  std::vector<float> norms = backend.download<float>(squares);
  for (float& norm : norms) norm = std::sqrt(std::max(norm, 0.0F));
  if (std::exchange(lora.needs_magnitude, false)) backend.write(lora.magnitude.data, norms.data());
  for (float& norm : norms) norm = norm == 0 ? 0 : 1 / norm;
  lora.inverse_norms = backend.upload(norms);
}

/// Returns nothing for an embedding, or for a matrix with a gain, which an update would have to
/// bypass.
std::vector<PackedLora> packed_parts(ModuleId id, const ModuleAdapter& own,
                                     const Parameters& parameters) {
  const Lora& lora = *own.lora;
  std::vector<PackedLora> packed;
  std::int64_t first = 0;
  for (int i = 0; i < own.parts; ++i) {
    const auto found = parameters.matrices.find(id.sibling(i));
    if (found == parameters.matrices.end() || found->second.gain) return {};
    const std::int64_t rows = found->second.matrix->rows();
    packed.push_back(
        lora.a.data.backend().pack_lora(lora.a.data, lora.b.data.slice(first, rows), lora.scale));
    first += rows;
  }
  return packed;
}

ExpertLora expert_lora_of(const Lora& lora) {
  const auto gradient_of = [](const Value& v) { return v.gradient ? *v.gradient : Tensor(); };
  return {lora.a.data,       lora.b.data,         lora.scale,         lora.a_transposed,
          lora.b_transposed, gradient_of(lora.a), gradient_of(lora.b)};
}

/// Fills ModuleAdapter::all_experts. The experts of one module and layer are adjacent in the map.
void group_experts(Adapter& adapter, const Parameters& parameters) {
  for (auto next = adapter.begin(); next != adapter.end();) {
    const auto first = next;
    const ModuleId beyond{first->first.name, first->first.layer + 1};
    next = adapter.lower_bound(beyond);
    if (first->first.expert < 0) continue;
    std::vector<ExpertLora>& all = first->second.all_experts;
    all.clear();
    if (!std::all_of(first, next, [](const auto& entry) { return entry.second.is_plain_lora(); }))
      continue;
    all.resize(std::prev(parameters.matrices.lower_bound(beyond))->first.expert + 1);
    for (auto entry = first; entry != next; ++entry)
      all[entry->first.expert] = expert_lora_of(*entry->second.lora);
  }
}

}  // namespace

std::shared_ptr<Adapter> snapshot_of(const Adapter& adapter) {
  auto snapshot = std::make_shared<Adapter>(adapter);
  // Tied modules share their values.
  std::map<const void*, Tensor> copies;
  const auto detach = [&](Value& value) {
    if (!value.requires_grad()) return;
    Tensor& copy = copies[value.data.data<float>()];
    if (!copy) {
      Backend& backend = value.data.backend();
      copy = backend.allocate(DType::float32, value.data.rows(), value.data.cols());
      backend.copy(value.data, copy, Into::replace);
    }
    // An empty gradient slot keeps the factors from being packed.
    value = {copy, std::make_shared<Tensor>()};
  };
  for (auto& [id, module] : *snapshot) {
    for (Value* value : {&module.weight, &module.bias, &module.token_rows}) detach(*value);
    if (!module.lora) continue;
    Lora& lora = *module.lora;
    for (Value* value : {&lora.a, &lora.b, &lora.bias, &lora.magnitude}) detach(*value);
  }
  return snapshot;
}

void append_rows(std::vector<AdapterSegment>& segments, const Adapter* adapter, std::int64_t rows) {
  if (rows == 0) return;
  if (segments.empty() || segments.back().adapter != adapter)
    segments.push_back(
        {adapter, segments.empty() ? 0 : segments.back().first_row + segments.back().rows, 0});
  segments.back().rows += rows;
}

void prepare_adapter(Adapter& adapter, const Parameters& parameters) {
  for (auto& [id, own] : adapter) {
    if (!own.lora) continue;
    Lora& lora = *own.lora;
    if (id.expert < 0 && own.is_plain_lora() && !lora.a.requires_grad() && !lora.b.requires_grad())
      lora.packed = packed_parts(id, own, parameters);
    if (!lora.packed.empty()) continue;
    if (!lora.a.requires_grad())
      lora.a_transposed = lora.a.data.backend().transposed_copy(lora.a.data);
    if (!lora.b.requires_grad())
      lora.b_transposed = lora.a.data.backend().transposed_copy(lora.b.data);
    if (lora.magnitude) compute_dora_norms(id, own, parameters);
  }
  group_experts(adapter, parameters);
}

}  // namespace kbit
