// Which tensors a model has in GGUF, and where their rows come from.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "convert/gguf/architecture.h"

namespace kbit {

/// Some rows of a module, or of its bias.
struct GgufSlice {
  /// What row `row` of the module is multiplied by.
  float factor_of(std::int64_t row) const { return row < scaled_rows ? factor : 1; }
  /// Permutes the rows of whole heads from NeoX to interleaved RoPE order, if `head_dim` is set.
  void reorder(std::span<std::byte> bytes, size_t row_bytes) const;

  ModuleId module;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  float factor = 1;
  std::int64_t scaled_rows = 0;
  /// The head size if rows must be permuted for RoPE, and otherwise 0.
  int head_dim = 0;
};

/// A weight, and its bias if it has one.
struct GgufModule {
  /// The tensor's name, without ".weight".
  std::string name;
  /// The shape of one slice.
  ModuleSpec spec;
  /// One slice, or one for each MoE expert.
  std::vector<GgufSlice> slices;

  std::vector<std::int64_t> shape() const;
};

std::vector<GgufModule> gguf_layout(const LoadPlan& plan, const GgufArchitecture& architecture);

}  // namespace kbit
