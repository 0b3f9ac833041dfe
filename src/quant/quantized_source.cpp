#include "quant/quantized_source.h"

#include <utility>

#include "base/error.h"

namespace kbit::quant {

void QuantizedRows::reshape(const QuantScheme& scheme, std::int64_t rows, std::int64_t cols) {
  KBIT_CHECK(!scheme.has_super_blocks || cols % kSuperBlock == 0);
  scheme_ = scheme;
  rows_ = rows;
  cols_ = cols;
  groups_ = scheme.groups(cols);
  row_floats_ =
      (groups_ + (scheme.has_super_blocks ? cols / kSuperBlock : 0)) * (scheme.has_offset ? 2 : 1);
  codes_.resize(rows * cols);
  floats_.resize(rows * row_floats_);
}

void QuantizedRows::dequantize(std::int64_t row, float* weights) const {
  const ConstQuantizedRow own = (*this)[row];
  const std::array<float, 256>& values = code_values(scheme_);
  const auto zero_point = static_cast<int>(-values[0]);
  for (std::int64_t group = 0; group < groups_; ++group) {
    const std::int64_t first = group * scheme_.group_size;
    const std::int64_t count = std::min<std::int64_t>(scheme_.group_size, cols_ - first);
    const std::uint8_t* codes = own.codes + first;
    float* out = weights + first;
    const float scale = own.scales[group];
    // Unlike a table lookup, the arithmetic on integer codes is vectorized.
    if (scheme_.codes == Codes::integer) {
      for (std::int64_t i = 0; i < count; ++i)
        out[i] = static_cast<float>(codes[i] - zero_point) * scale;
    } else {
      for (std::int64_t i = 0; i < count; ++i) out[i] = values[codes[i]] * scale;
    }
    if (!scheme_.has_offset) continue;
    const float offset = own.offsets[group];
    for (std::int64_t i = 0; i < count; ++i) out[i] += offset;
  }
}

void QuantizedSource::dequantize(Range rows, float* weights) const {
  constexpr std::int64_t kRowsAtOnce = 16;
  const std::span<const std::int32_t> order = column_order();
  std::vector<float> sorted(order.size());
  QuantizedRows some;
  for (std::int64_t first = rows.first; first < rows.end(); first += kRowsAtOnce) {
    read({first, std::min(kRowsAtOnce, rows.end() - first)}, some);
    for (std::int64_t row = 0; row < some.rows(); ++row, weights += cols_) {
      some.dequantize(row, order.empty() ? weights : sorted.data());
      for (size_t i = 0; i < order.size(); ++i) weights[order[i]] = sorted[i];
    }
  }
}

QuantizedMatrix::QuantizedMatrix(QuantizedRows values, std::vector<std::int32_t> column_order)
    : QuantizedSource(values.scheme(), values.rows(), values.cols()),
      values_(std::move(values)),
      order_(std::move(column_order)) {
  KBIT_CHECK(std::ssize(order_) == (scheme().has_permutation ? cols() : 0));
}

void QuantizedMatrix::fill(Range rows, QuantizedRows& out, std::int64_t at) const {
  // A row's scales, offsets and steps lie together, and so do consecutive rows.
  const ConstQuantizedRow first = values_[rows.first];
  const std::int64_t floats = values_[rows.end()].scales - first.scales;
  std::copy_n(first.codes, rows.count * cols(), out[at].codes);
  std::copy_n(first.scales, floats, out[at].scales);
}

}  // namespace kbit::quant
