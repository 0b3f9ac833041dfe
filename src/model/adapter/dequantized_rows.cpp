#include "model/adapter/dequantized_rows.h"

namespace kbit {

DequantizedRows::DequantizedRows(const ModulePlan& module, ModuleReader& reader) {
  if (is_four_bit(module.storage)) {
    four_bits_ = &reader.four_bits(module).matrix;
  } else if (module.storage == Storage::int8) {
    int8_ = &reader.int8(module);
  } else if (is_quantized(module.storage)) {
    quantized_ = reader.quantized(module);
  } else {
    source_ = reader.weight(module);
  }
}

DequantizedRows::DequantizedRows(const AdapterTensor& weight) {
  const StoredTensor& stored = *weight.stored;
  if (is_weight_type(stored.dtype) && !weight.site.transposed) {
    source_ = std::make_unique<StoredSource>(stored, stored.dtype, weight.rows, weight.cols);
    return;
  }
  held_ = weight.from_stored(stored);
  source_ = std::make_unique<MemorySource>(HostMatrix{
      reinterpret_cast<const std::byte*>(held_.data()), DType::float32, weight.rows, weight.cols});
}

DequantizedRows::~DequantizedRows() {
  if (quantized_) quantized_->page_out(band_rows_);
}

void DequantizedRows::move_to(std::int64_t first_row, std::int64_t count) {
  if (source_) band_ = source_->read(first_row, count);
  if (quantized_) {
    quantized_->page_out(band_rows_);
    quantized_->page_in({first_row, count});
  }
  band_rows_ = {first_row, count};
}

void DequantizedRows::read(std::int64_t first, std::span<float> rows) const {
  if (four_bits_ != nullptr) return quant::dequantize(*four_bits_, first * four_bits_->cols, rows);
  if (int8_ != nullptr) return quant::dequantize_rows(*int8_, first, rows);
  if (quantized_)
    return quantized_->dequantize({first, std::ssize(rows) / quantized_->cols()}, rows.data());
  convert(band_.row(first - band_rows_.first), band_.dtype, rows.data(), DType::float32,
          rows.size());
}

DequantizedRows base_rows(const AdapterPlan& adapter, const LoadPlan& model, ModuleId id,
                          ModuleReader& reader) {
  for (const AdapterTensor& tensor : adapter.tensors) {
    if (tensor.is_frozen && (tensor.site.spec.id == id || tensor.tied_module == id))
      return DequantizedRows(tensor);
  }
  return {model.module_with(id), reader};
}

}  // namespace kbit
