// A module's weight as a view of GGUF tensors. It undoes what a GgufTensor describes, a few rows at
// a time, and leaves quantized weights quantized.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "formats/gguf/reader.h"
#include "model/gguf/tensor.h"
#include "quant/quantized_source.h"

namespace kbit {

/// Where a module's rows and columns lie in its tensors. All experts of a stack have the same map.
struct GgufRowMap {
  /// Consecutive rows of the module that are consecutive in one tensor too.
  struct Run {
    Range rows;
    /// The tensor's place among the module's, and the run's first row in it.
    size_t tensor;
    std::int64_t first;
    /// What the file's values have been multiplied by.
    float factor;
  };

  /// `tensors` must cover each row of the module once.
  explicit GgufRowMap(std::span<const GgufTensor* const> tensors);

  /// Calls `visit` with the parts of the runs that lie within `rows`.
  template <class Visitor>
  void for_each_run(Range rows, const Visitor& visit) const {
    for (size_t i = run_with(rows.first); i < runs.size() && runs[i].rows.first < rows.end(); ++i)
      visit(clipped(runs[i], rows));
  }
  bool scales_rows() const;
  /// Whether the module is one tensor as it is.
  bool is_identity() const;

  /// In the order of the module's rows.
  std::vector<Run> runs;
  /// As in GgufTensor: the order of all tensors' columns, and each tensor's `transposed_rows`.
  GgufOrder column_order;
  std::vector<std::int64_t> transposed_rows;

 private:
  size_t run_with(std::int64_t row) const;
  static Run clipped(Run run, Range rows);
};

class GgufModuleRows final : public GatheredRows {
 public:
  struct Part {
    /// Its shape is [rows, cols] as stored.
    gguf::MappedTensor tensor;
    /// Null if the tensor has a float type.
    std::shared_ptr<const quant::QuantizedSource> quantized;
  };

  /// `tensors` are in the order of those that `map` was made from.
  GgufModuleRows(std::shared_ptr<const GgufRowMap> map, std::vector<gguf::MappedTensor> tensors,
                 std::int64_t cols);

  const GgufRowMap& map() const { return *map_; }
  const std::vector<Part>& parts() const { return parts_; }
  /// Whether every row is a row of codes in the file.
  bool stays_quantized() const;
  void read(Range rows, float* values) const override;

 private:
  std::shared_ptr<const GgufRowMap> map_;
  std::vector<Part> parts_;
  std::int64_t cols_;
};

/// Some rows of a tensor that is seen as a matrix of `cols` columns.
gguf::MappedTensor gguf_rows(const gguf::MappedTensor& tensor, Range rows, std::int64_t cols);
/// All values of a small tensor.
std::vector<float> gguf_values(const gguf::MappedTensor& tensor);
/// A float32 tensor that is in memory, and came from the file at `path`.
StoredTensor tensor_in_memory(std::string name, std::vector<std::int64_t> shape,
                              std::span<const float> values, const SharedPath& path);

Error missing_gguf_tensor(const gguf::Reader& file, std::string_view name);
/// Throws unless the tensor has this shape, apart from dimensions of 1.
void require_gguf_shape(const gguf::MappedTensor& tensor, const std::vector<std::int64_t>& shape);

}  // namespace kbit
