// A tensor of a GGUF file, described as data: which module it comes from, and how its values are
// selected, reordered and scaled on the way.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/range.h"
#include "nn/module_spec.h"

namespace kbit {

/// The name of a module's tensor. `{}` stands for the layer's index.
struct GgufName {
  ModuleName module;
  std::string_view tensor;
};

/// Indices along one axis: for each place in the file, the place in the module that it comes from.
using GgufOrder = std::vector<std::int64_t>;

/// The same `run` of each of `groups` consecutive groups of `size` indices.
GgufOrder run_of_each_group(std::int64_t groups, std::int64_t size, Range run);
/// Changes `run` from NeoX's order of RoPE pairs to the interleaved one, in each of `groups`
/// groups.
GgufOrder interleaved_pairs(std::int64_t groups, std::int64_t size, Range run);

struct GgufTensor {
  /// A vector that llama.cpp needs and the model does not store.
  static GgufTensor constant(std::string tensor_name, std::vector<float> values);

  /// Keeps only these rows of the module, counted from `first_row`, in this order.
  void select_rows(GgufOrder rows);
  /// The module's rows that some of the tensor's rows come from.
  GgufOrder source_rows(Range rows) const;
  /// What row `row` of the module is multiplied by.
  float factor_of(std::int64_t row) const { return row < scaled_rows ? factor : 1; }
  /// These two apply and undo `column_order` in whole rows.
  void permute_columns(std::span<float> rows) const;
  void restore_columns(std::span<float> rows) const;

  /// The shape in the file, outermost dimension first.
  std::vector<std::int64_t> shape() const;
  /// The shape with the module's own axes: [rows, cols], after the number of experts if it has any.
  std::vector<std::int64_t> matrix_shape() const;
  /// The shapes of A and B in a GGUF LoRA of the tensor.
  std::pair<std::vector<std::int64_t>, std::vector<std::int64_t>> lora_shapes(int rank) const;
  /// The name of the bias, which follows the tensor in the file if `spec` has one.
  std::string bias_name() const;

  std::string name;
  /// The module, or the part of a fused one, with as many rows as the tensor takes.
  ModuleSpec spec;
  /// The module that is read, or one for each MoE expert. A constant has none.
  std::vector<ModuleId> sources;
  std::vector<float> constants;
  /// Whether the tensor is a whole fused matrix, of which `spec.id` is the first part.
  bool is_fused = false;

  std::int64_t first_row = 0;
  /// If these are empty, the rows and the columns keep their order.
  GgufOrder row_order;
  GgufOrder column_order;
  /// Unless 0, each group of this many rows is stored as its transpose.
  std::int64_t transposed_rows = 0;
  /// If not empty, this replaces the shape without moving any value.
  std::vector<std::int64_t> reshaped;

  /// A value becomes (value + offset) * factor, where the factor applies only to the module's first
  /// `scaled_rows` rows.
  float offset = 0;
  float factor = 1;
  std::int64_t scaled_rows = 0;
  /// Whether each row is instead scaled to a length of 1.
  bool normalize_rows = false;
  /// Whether a value instead becomes -exp(value), as a recurrent layer's `A_log` does.
  bool negated_exp = false;

  /// Whether llama.cpp applies a GGUF LoRA to the tensor correctly.
  bool takes_lora = true;
};

}  // namespace kbit
