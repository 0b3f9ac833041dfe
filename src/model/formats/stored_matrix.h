// A matrix that is quantized in its checkpoint, whatever the format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "formats/safetensors.h"
#include "quant/quantized_source.h"
#include "quant/storage.h"

namespace kbit {

/// The type of a quantized module in a checkpoint.
struct StoredType {
  /// As `inspect` shows it, such as "Q4_K" or "awq int4".
  std::string name;
  QuantScheme scheme;
  /// Anything but `other` means that kbit can write this type too, with this block size.
  Storage storage = Storage::other;
  int block_size = 64;
  /// Whether bitsandbytes' double quantization is used.
  bool nested = false;
  /// The type of the weights that were quantized, if the format records it.
  std::optional<DType> dtype;
};

/// The tensors of a quantized module. Their types and shapes have been checked, and their codes
/// have not been read. A format derives from it and implements `fill`, which may throw an Error.
class StoredMatrix : public quant::QuantizedSource {
 public:
  /// Whether consecutive rows of the matrix take consecutive bytes of each tensor.
  enum class Order { row_major, other };

  /// `tensors` must start with the codes. They may be views of a part of a larger tensor.
  StoredMatrix(StoredType type, std::int64_t rows, std::int64_t cols,
               std::vector<StoredTensor> tensors, Order order = Order::row_major);

  const StoredType& type() const { return type_; }
  const std::vector<StoredTensor>& tensors() const { return tensors_; }
  const StoredTensor& codes() const { return tensors_.front(); }
  /// The size of the tensors in their files.
  std::uint64_t stored_bytes() const;
  /// The most of them that is resident while the matrix is read in bands.
  std::uint64_t paged_bytes() const;

  void page_in(Range rows) const override;
  void page_out(Range rows) const override;

 private:
  StoredType type_;
  std::vector<StoredTensor> tensors_;
  Order order_;
};

}  // namespace kbit
