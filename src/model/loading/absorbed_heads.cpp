#include "model/loading/absorbed_heads.h"

#include <vector>

#include "base/dtype.h"

namespace kbit {
namespace {

std::int64_t rows_per_head(const ModuleSpec& module) {
  return module.rows / module.sharding.sections.front().heads;
}

MatrixFormat absorbed_key_format(const ModuleSpec& module, const Slice& slice) {
  const MatrixFormat& whole = slice.format;
  MatrixFormat format{.rows = whole.cols,
                      .cols = module.absorbed_key_dim,
                      .dtype = whole.dtype,
                      .compute = whole.compute,
                      .may_quantize = whole.is_quantized()};
  if (format.may_quantize)
    format.dtype = whole.compute == Compute::fast ? DType::float16 : DType::float32;
  return format;
}

Slice absorbed_value_slice(const ModuleSpec& module, Slice slice, std::int64_t head) {
  const std::int64_t size = rows_per_head(module);
  slice.format.rows = size - module.absorbed_key_dim;
  slice.rows = {
      {slice.rows.front().first + head * size + module.absorbed_key_dim, slice.format.rows}};
  return slice;
}

/// The transpose of a matrix in any format, as its product with the identity matrix.
Tensor dequantized_transpose(const std::shared_ptr<const Matrix>& matrix, Backend& backend) {
  const std::int64_t size = matrix->cols();
  std::vector<float> identity(size * size);
  for (std::int64_t i = 0; i < size; ++i) identity[i * size + i] = 1;
  const Weights weights{matrix};
  return backend.linear(backend.upload(identity, size), {&weights, 1}, {});
}

}  // namespace

AbsorbedHeads pack_absorbed_heads(
    const ModuleSpec& module, const Slice& slice, const std::shared_ptr<const Matrix>& matrix,
    const std::function<std::shared_ptr<const Matrix>(const Slice&)>& pack, Backend& backend) {
  const std::int64_t size = rows_per_head(module);
  const std::int64_t heads = slice.format.rows / size;
  const MatrixFormat format = absorbed_key_format(module, slice);
  const DType dtype = format.dtype;
  const auto transposed = backend.on_host(dequantized_transpose(matrix, backend));
  const size_t row_bytes = format.cols * size_of(dtype);
  std::vector<std::byte> keys(format.rows * row_bytes);

  AbsorbedHeads packed;
  for (std::int64_t head = 0; head < heads; ++head) {
    for (std::int64_t row = 0; row < format.rows; ++row) {
      convert(transposed[row] + head * size, DType::float32, keys.data() + row * row_bytes, dtype,
              format.cols);
    }
    MemorySource source({keys.data(), dtype, format.rows, format.cols});
    packed.keys.push_back({Weights{backend.pack(format, source)}});
  }
  for (std::int64_t head = 0; head < heads; ++head)
    packed.values.push_back({Weights{pack(absorbed_value_slice(module, slice, head))}});
  return packed;
}

std::uint64_t absorbed_bytes(const ModuleSpec& module, const Slice& slice, const Backend& backend) {
  if (module.absorbed_key_dim == 0) return 0;
  return slice.format.rows / rows_per_head(module) *
         (backend.packed_bytes(absorbed_key_format(module, slice)) +
          backend.packed_bytes(absorbed_value_slice(module, slice, 0).format));
}

}  // namespace kbit
