#include "model/gguf/module_rows.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "formats/gguf/blocks.h"

namespace kbit {
namespace {

GgufModuleRows::Part gguf_part(gguf::MappedTensor tensor) {
  auto quantized = gguf::float_type(tensor.type) ? nullptr : gguf::quantized_source(tensor);
  return {std::move(tensor), std::move(quantized)};
}

void read_stored_rows(const GgufModuleRows::Part& part, Range rows, float* values) {
  if (part.quantized) return part.quantized->dequantize(rows, values);
  const gguf::MappedTensor& tensor = part.tensor;
  const std::int64_t cols = tensor.shape.back();
  convert(&tensor.bytes[gguf::bytes_of(tensor.type, rows.first * cols)],
          *gguf::float_type(tensor.type), values, DType::float32, rows.count * cols);
}

/// Reads rows of a matrix that is stored as the transpose of each group of `group_rows` rows.
void read_transposed_rows(const GgufModuleRows::Part& part, std::int64_t group_rows, Range rows,
                          std::int64_t cols, float* values) {
  std::vector<float> group(cols * group_rows);
  for (std::int64_t row = rows.first; row < rows.end(); ++row) {
    if (row == rows.first || row % group_rows == 0)
      read_stored_rows(part, {row / group_rows * cols, cols}, group.data());
    for (std::int64_t col = 0; col < cols; ++col)
      *values++ = group[col * group_rows + row % group_rows];
  }
}

}  // namespace

GgufRowMap::GgufRowMap(std::span<const GgufTensor* const> tensors)
    : column_order(tensors.front()->column_order) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    const GgufTensor& tensor = *tensors[i];
    KBIT_CHECK(tensor.column_order == column_order);
    transposed_rows.push_back(tensor.transposed_rows);
    std::int64_t place = 0;
    for (const std::int64_t row : tensor.source_rows({0, tensor.spec.rows})) {
      const float factor = tensor.factor_of(row);
      if (place == 0 || runs.back().rows.end() != row || runs.back().factor != factor)
        runs.push_back({{row, 0}, i, place, factor});
      ++runs.back().rows.count;
      ++place;
    }
  }
  std::ranges::sort(runs, {}, [](const Run& run) { return run.rows.first; });
  for (size_t i = 0; i < runs.size(); ++i)
    KBIT_CHECK(runs[i].rows.first == (i == 0 ? 0 : runs[i - 1].rows.end()));
}

size_t GgufRowMap::run_with(std::int64_t row) const {
  return std::ranges::upper_bound(runs, row, {}, [](const Run& run) { return run.rows.end(); }) -
         runs.begin();
}

GgufRowMap::Run GgufRowMap::clipped(Run run, Range rows) {
  const std::int64_t first = std::max(run.rows.first, rows.first);
  run.first += first - run.rows.first;
  run.rows = {first, std::min(run.rows.end(), rows.end()) - first};
  return run;
}

bool GgufRowMap::scales_rows() const {
  return std::ranges::any_of(runs, [](const Run& run) { return run.factor != 1; });
}

bool GgufRowMap::is_identity() const {
  return runs.size() == 1 && !scales_rows() && column_order.empty() && transposed_rows[0] == 0;
}

GgufModuleRows::GgufModuleRows(std::shared_ptr<const GgufRowMap> map,
                               std::vector<gguf::MappedTensor> tensors, std::int64_t cols)
    : map_(std::move(map)), cols_(cols) {
  for (gguf::MappedTensor& tensor : tensors) parts_.push_back(gguf_part(std::move(tensor)));
}

bool GgufModuleRows::stays_quantized() const {
  return std::ranges::max(map_->transposed_rows) == 0 &&
         std::ranges::all_of(parts_, [](const Part& part) { return part.quantized != nullptr; });
}

void GgufModuleRows::read(Range rows, float* values) const {
  const GgufOrder& order = map_->column_order;
  std::vector<float> stored(order.size());
  map_->for_each_run(rows, [&](const GgufRowMap::Run& run) {
    const Range own{run.first, run.rows.count};
    float* out = values + (run.rows.first - rows.first) * cols_;
    if (const std::int64_t group_rows = map_->transposed_rows[run.tensor]; group_rows != 0) {
      read_transposed_rows(parts_[run.tensor], group_rows, own, cols_, out);
    } else {
      read_stored_rows(parts_[run.tensor], own, out);
    }
    if (order.empty() && run.factor == 1) return;
    for (std::int64_t row = 0; row < own.count; ++row, out += cols_) {
      for (std::int64_t col = 0; col < cols_; ++col) out[col] /= run.factor;
      std::copy_n(out, order.size(), stored.begin());
      for (size_t col = 0; col < order.size(); ++col) out[order[col]] = stored[col];
    }
  });
  for (const Part& part : parts_) part.tensor.file->release(part.tensor.bytes);
}

gguf::MappedTensor gguf_rows(const gguf::MappedTensor& tensor, Range rows, std::int64_t cols) {
  gguf::MappedTensor view = tensor;
  const std::uint64_t row_bytes = gguf::bytes_of(tensor.type, cols);
  view.bytes = tensor.bytes.subspan(rows.first * row_bytes, rows.count * row_bytes);
  view.shape = {rows.count, cols};
  return view;
}

std::vector<float> gguf_values(const gguf::MappedTensor& tensor) {
  const std::int64_t count =
      std::reduce(tensor.shape.begin(), tensor.shape.end(), std::int64_t{1}, std::multiplies<>());
  std::vector<float> values(count);
  read_stored_rows(gguf_part(gguf_rows(tensor, {0, 1}, count)), {0, 1}, values.data());
  return values;
}

StoredTensor tensor_in_memory(std::string name, std::vector<std::int64_t> shape,
                              std::span<const float> values, const SharedPath& path) {
  const std::span<const std::byte> bytes = std::as_bytes(values);
  auto file = std::make_shared<const MappedFile>(std::vector(bytes.begin(), bytes.end()));
  return {std::move(name), DType::float32, std::move(shape), file->bytes(), file, path};
}

Error missing_gguf_tensor(const gguf::Reader& file, std::string_view name) {
  return error("{} has no tensor {}, which the model needs", file.path().string(), name)
      .cure("{}", gguf::kConvertAgain);
}

void require_gguf_shape(const gguf::MappedTensor& tensor, const std::vector<std::int64_t>& shape) {
  const auto squeezed = [](std::vector<std::int64_t> sizes) {
    std::erase(sizes, 1);
    return sizes;
  };
  // The blocks of a quantized type run along the last dimension, so that one must agree.
  const bool has_whole_blocks = shape.back() % gguf::block_size(tensor.type) == 0;
  if (squeezed(tensor.shape) == squeezed(shape) && has_whole_blocks) return;
  throw error("tensor {} in {} is [{}], where the model needs [{}]", tensor.name,
              tensor.path.string(), fmt::join(tensor.shape, ", "), fmt::join(shape, ", "))
      .cure("check that the file is undamaged, and that an adapter was made for this model");
}

}  // namespace kbit
