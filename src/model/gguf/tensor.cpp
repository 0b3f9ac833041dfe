#include "model/gguf/tensor.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace kbit {

GgufOrder run_of_each_group(std::int64_t groups, std::int64_t size, Range run) {
  GgufOrder order(groups * run.count);
  for (std::int64_t i = 0; i < std::ssize(order); ++i)
    order[i] = i / run.count * size + run.first + i % run.count;
  return order;
}

GgufOrder interleaved_pairs(std::int64_t groups, std::int64_t size, Range run) {
  GgufOrder order(groups * size);
  std::iota(order.begin(), order.end(), 0);
  for (std::int64_t first = run.first; first < std::ssize(order); first += size) {
    for (std::int64_t i = 0; i < run.count; ++i)
      order[first + i] = first + i / 2 + i % 2 * (run.count / 2);
  }
  return order;
}

GgufTensor GgufTensor::constant(std::string tensor_name, std::vector<float> values) {
  return {.name = std::move(tensor_name),
          .spec = {{ModuleName::none}, ModuleKind::raw, 1, std::ssize(values)},
          .constants = std::move(values)};
}

void GgufTensor::select_rows(GgufOrder rows) {
  spec.rows = std::ssize(rows);
  row_order = std::move(rows);
}

GgufOrder GgufTensor::source_rows(Range rows) const {
  GgufOrder order(rows.count);
  for (std::int64_t row = rows.first; row < rows.end(); ++row)
    order[row - rows.first] = first_row + (row_order.empty() ? row : row_order[row]);
  return order;
}

void GgufTensor::permute_columns(std::span<float> rows) const {
  if (column_order.empty()) return;
  std::vector<float> row(column_order.size());
  for (; !rows.empty(); rows = rows.subspan(row.size())) {
    std::copy_n(rows.begin(), row.size(), row.begin());
    for (size_t col = 0; col < row.size(); ++col) rows[col] = row[column_order[col]];
  }
}

void GgufTensor::restore_columns(std::span<float> rows) const {
  if (column_order.empty()) return;
  std::vector<float> row(column_order.size());
  for (; !rows.empty(); rows = rows.subspan(row.size())) {
    std::copy_n(rows.begin(), row.size(), row.begin());
    for (size_t col = 0; col < row.size(); ++col) rows[column_order[col]] = row[col];
  }
}

std::vector<std::int64_t> GgufTensor::shape() const {
  if (!reshaped.empty()) return reshaped;
  if (spec.is_vector()) return {spec.cols};
  if (transposed_rows != 0) return {spec.rows / transposed_rows, spec.cols, transposed_rows};
  return matrix_shape();
}

std::vector<std::int64_t> GgufTensor::matrix_shape() const {
  if (spec.id.expert < 0) return {spec.rows, spec.cols};
  return {std::ssize(sources), spec.rows, spec.cols};
}

std::pair<std::vector<std::int64_t>, std::vector<std::int64_t>> GgufTensor::lora_shapes(
    int rank) const {
  if (spec.kind == ModuleKind::embedding) return {{spec.rows, rank}, {spec.cols, rank}};
  std::vector<std::int64_t> a = matrix_shape();
  std::vector<std::int64_t> b = a;
  a[a.size() - 2] = b.back() = rank;
  return {a, b};
}

std::string GgufTensor::bias_name() const {
  return name.substr(0, name.rfind('.')) + ".bias";
}

}  // namespace kbit
