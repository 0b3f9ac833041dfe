#pragma once

#include <memory>
#include <span>
#include <vector>

#include "model/adapter/peft_adapter.h"
#include "model/loading/module_reader.h"

namespace kbit {

/// Reads a matrix as float32, however it is stored. One thread moves to a band of rows, and many
/// may then read it.
class DequantizedRows {
 public:
  /// Valid until `reader` reads another quantized module.
  DequantizedRows(const ModulePlan& module, ModuleReader& reader);
  /// For a weight that an adapter holds whole.
  explicit DequantizedRows(const AdapterTensor& weight);

  DequantizedRows(DequantizedRows&&) = default;
  ~DequantizedRows();

  void move_to(std::int64_t first_row, std::int64_t count);
  /// Dequantizes whole rows of the band, starting at row `first` of the matrix.
  void read(std::int64_t first, std::span<float> rows) const;

 private:
  // Exactly one of these four is set.
  const quant::FourBitMatrix* four_bits_ = nullptr;
  const quant::Int8Matrix* int8_ = nullptr;
  std::shared_ptr<const quant::QuantizedSource> quantized_;
  std::unique_ptr<WeightSource> source_;

  /// What `source_` reads, if it could not stay in its file.
  std::vector<float> held_;
  HostMatrix band_{};
  Range band_rows_;
};

/// The embedding or the head that an adapter's token rows go into: the adapter's own copy of the
/// base's, if it has one.
DequantizedRows base_rows(const AdapterPlan& adapter, const LoadPlan& model, ModuleId id,
                          ModuleReader& reader);

}  // namespace kbit
