#include "model/formats/layouts/row_major.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "base/error.h"
#include "model/formats/layouts/bit_stream.h"
#include "model/formats/layouts/column_order.h"
#include "model/formats/layouts/scales.h"

namespace kbit {
namespace {

std::vector<std::int64_t> scale_grid(const RowMajorType& type, std::int64_t rows,
                                     std::int64_t cols) {
  return {divide_up(rows, type.block_rows), divide_up(cols, type.block_cols)};
}

bool has_scale_dtype(const RowMajorType& type, DType dtype) {
  return is_weight_type(dtype) || dtype == DType::float8_e4m3 || dtype == DType::float8_e8m0 ||
         (dtype == DType::uint8 && type.has_e8m0_scales);
}

std::vector<std::int64_t> squeezed(std::vector<std::int64_t> shape) {
  std::erase(shape, 1);
  return shape;
}

bool has_nan_code(const std::uint8_t* codes, std::int64_t count) {
  std::uint8_t largest = 0;
  for (std::int64_t i = 0; i < count; ++i)
    largest = std::max<std::uint8_t>(largest, codes[i] & 0x7F);
  return largest == 0x7F;
}

std::vector<StoredTensor> tensors_to_page(const RowMajorTensors& tensors) {
  std::vector<StoredTensor> all{tensors.codes, tensors.scales};
  if (tensors.zero_points) all.push_back(*tensors.zero_points);
  return all;
}

class RowMajorMatrix final : public StoredMatrix {
 public:
  RowMajorMatrix(StoredType stored, std::int64_t outputs, std::int64_t inputs, int block_rows,
                 RowMajorTensors parts)
      : StoredMatrix(std::move(stored), outputs, inputs, tensors_to_page(parts)),
        block_rows_(block_rows),
        first_row_(parts.first_row),
        factor_(parts.factor),
        column_order_(std::move(parts.column_order)) {}

  std::span<const std::int32_t> column_order() const override { return column_order_; }

  void fill(Range range, quant::QuantizedRows& out, std::int64_t at) const override {
    for (std::int64_t i = 0; i < range.count; ++i) {
      fill_codes(range.first + i, out[at + i].codes);
      fill_scales((first_row_ + range.first + i) / block_rows_, out[at + i]);
    }
    sort_columns(column_order_, range.count, out[at].codes);
  }

 private:
  void fill_codes(std::int64_t row, std::uint8_t* out) const {
    const std::span<const std::byte> bytes = codes().bytes;
    const std::int64_t count = cols();
    unpack_codes(&bytes[row * (std::ssize(bytes) / rows())], scheme().bits, count, out);
    if (codes().dtype == DType::int8) {
      for (std::int64_t i = 0; i < count; ++i) out[i] ^= 0x80;
    } else if (scheme().codes == Codes::e4m3 && has_nan_code(out, count)) {
      throw damaged_tensor(codes(), "a weight that is NaN");
    }
  }

  void fill_scales(std::int64_t grid_row, const quant::QuantizedRow& out) const {
    const std::int64_t groups = scheme().groups(cols());
    const float factor = factor_;
    read_scales(tensors()[1], {grid_row * groups, groups}, out.scales);
    for (std::int64_t group = 0; group < groups; ++group) out.scales[group] *= factor;
    if (!scheme().has_offset) return;
    const StoredTensor& zeros = tensors()[2];
    for (std::int64_t group = 0; group < groups; ++group) {
      const int zero = zeros.dtype == DType::int8
                           ? static_cast<std::int8_t>(zeros.bytes[grid_row * groups + group]) +
                                 (1 << (scheme().bits - 1))
                           : code_at(&zeros.bytes[4 * group], scheme().bits, grid_row, groups);
      out.offsets[group] = -out.scales[group] * static_cast<float>(zero);
    }
  }

  std::int64_t block_rows_;
  std::int64_t first_row_;
  float factor_;
  std::vector<std::int32_t> column_order_;
};

std::string row_major_name(const RowMajorType& type) {
  if (type.codes == Codes::integer) return fmt::format("int{}", type.bits);
  const bool is_mx = type.has_e8m0_scales && type.block_rows == 1 && type.block_cols == 32;
  if (type.codes == Codes::e2m1) return is_mx ? "mxfp4" : "nvfp4";
  if (is_mx) return "mxfp8";
  return type.block_cols == RowMajorType::kWhole ? "fp8" : "block fp8";
}

}  // namespace

StoredType RowMajorType::stored_type(std::int64_t cols) const {
  return {.name = row_major_name(*this),
          .scheme = {.codes = codes,
                     .bits = bits,
                     .group_size = static_cast<int>(std::min<std::int64_t>(block_cols, cols)),
                     .has_offset = has_zero_points}};
}

bool RowMajorType::fits_scales(const StoredTensor& scales, std::int64_t rows,
                               std::int64_t cols) const {
  if (!has_scale_dtype(*this, scales.dtype)) return false;
  const std::vector<std::int64_t> grid = scale_grid(*this, rows, cols);
  // Writers differ in which axes of length 1 they keep or add.
  return scales.shape.size() == 2 ? scales.shape == grid : squeezed(scales.shape) == squeezed(grid);
}

const StoredTensor& RowMajorType::claim_scales(TensorClaims& claims, const std::string& name,
                                               std::int64_t rows, std::int64_t cols) const {
  const StoredTensor& scales = claims.claim(name);
  if (fits_scales(scales, rows, cols)) return scales;
  // This throws, and says which type and shape would fit.
  return claims.claim(name, has_scale_dtype(*this, scales.dtype) ? scales.dtype : DType::float32,
                      scale_grid(*this, rows, cols));
}

std::shared_ptr<const StoredMatrix> make_row_major(const RowMajorType& type, StoredType stored,
                                                   std::int64_t rows, std::int64_t cols,
                                                   RowMajorTensors tensors) {
  KBIT_CHECK(stored.scheme.has_offset == tensors.zero_points.has_value());
  stored.scheme.has_permutation = !tensors.column_order.empty();
  return std::make_shared<RowMajorMatrix>(std::move(stored), rows, cols, type.block_rows,
                                          std::move(tensors));
}

}  // namespace kbit
