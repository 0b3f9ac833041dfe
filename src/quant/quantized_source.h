// The one form in which quantized weights pass from any file format to any back end: a byte for
// each code, and float32 scales and offsets. It is read a few rows at a time, so it never has to be
// in memory whole.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/interrupt.h"
#include "base/range.h"
#include "quant/scheme.h"

namespace kbit::quant {

/// One row of a QuantizedRows. What the scheme does not have is null.
template <class Code, class Float>
struct QuantizedRowOf {
  /// One for each column, below 2^bits.
  Code* codes;
  /// One for each group. A scale may be negative or zero.
  Float* scales;
  Float* offsets;
  /// One for each super-block: what its scales, and its offsets, are multiples of.
  Float* scale_steps;
  Float* offset_steps;
};
using QuantizedRow = QuantizedRowOf<std::uint8_t, float>;
using ConstQuantizedRow = QuantizedRowOf<const std::uint8_t, const float>;

/// Some rows of a quantized matrix.
class QuantizedRows {
 public:
  /// Sets the shape and makes room for it, reusing the memory of an earlier one.
  void reshape(const QuantScheme& scheme, std::int64_t rows, std::int64_t cols);

  const QuantScheme& scheme() const { return scheme_; }
  std::int64_t rows() const { return rows_; }
  std::int64_t cols() const { return cols_; }
  QuantizedRow operator[](std::int64_t row) { return row_of<QuantizedRow>(*this, row); }
  ConstQuantizedRow operator[](std::int64_t row) const {
    return row_of<ConstQuantizedRow>(*this, row);
  }

  /// Writes a row's `cols()` weights, in the order of its codes.
  void dequantize(std::int64_t row, float* weights) const;

 private:
  template <class Row, class Self>
  static Row row_of(Self& self, std::int64_t row) {
    const QuantScheme& scheme = self.scheme_;
    auto* scales = self.floats_.data() + row * self.row_floats_;
    auto* steps = scales + self.groups_ * (scheme.has_offset ? 2 : 1);
    return {
        self.codes_.data() + row * self.cols_, scales,
        scheme.has_offset ? scales + self.groups_ : nullptr,
        scheme.has_super_blocks ? steps : nullptr,
        scheme.has_super_blocks && scheme.has_offset ? steps + self.cols_ / kSuperBlock : nullptr};
  }

  QuantScheme scheme_;
  std::int64_t rows_ = 0;
  std::int64_t cols_ = 0;
  std::int64_t groups_ = 0;
  std::int64_t row_floats_ = 0;
  std::vector<std::uint8_t> codes_;
  std::vector<float> floats_;
};

/// A quantized matrix, [outputs, inputs]. Many threads may call its methods at once.
class QuantizedSource {
 public:
  QuantizedSource(const QuantScheme& scheme, std::int64_t rows, std::int64_t cols)
      : scheme_(scheme), rows_(rows), cols_(cols) {}
  virtual ~QuantizedSource() = default;

  const QuantScheme& scheme() const { return scheme_; }
  std::int64_t rows() const { return rows_; }
  std::int64_t cols() const { return cols_; }

  /// Fills the rows of `out` from `at` on. Back ends ask for 16 or 32 rows at a time, and loading
  /// is as fast as this is.
  virtual void fill(Range rows, QuantizedRows& out, std::int64_t at) const = 0;
  /// If the scheme has a permutation: for each column of codes, the input that it multiplies.
  virtual std::span<const std::int32_t> column_order() const { return {}; }
  /// A source in a mapped file reads the pages of these rows ahead, and releases them afterwards.
  virtual void page_in(Range /*rows*/) const {}
  virtual void page_out(Range /*rows*/) const {}

  void read(Range rows, QuantizedRows& out) const {
    out.reshape(scheme_, rows.count, cols_);
    fill(rows, out, 0);
  }
  /// Writes the weights of whole rows, with the columns in the order of the inputs.
  void dequantize(Range rows, float* weights) const;

  /// Calls `visit(rows)` for bands of rows in order, each while it is paged in. All bands but the
  /// last have a multiple of `unit` rows.
  template <class Visitor>
  void for_each_band(std::int64_t unit, const Visitor& visit) const {
    const std::int64_t step = std::max<std::int64_t>(1, kBandWeights / cols_ / unit) * unit;
    for (std::int64_t first = 0; first < rows_; first += step) {
      const Range band{first, std::min(step, rows_ - first)};
      check_interrupt();
      page_in(band);
      visit(band);
      page_out(band);
    }
  }

  static constexpr std::int64_t kBandWeights = 1 << 24;

 private:
  QuantScheme scheme_;
  std::int64_t rows_;
  std::int64_t cols_;
};

/// A quantized matrix that is in memory whole, such as a quantizer's result.
class QuantizedMatrix final : public QuantizedSource {
 public:
  /// `column_order` must be given if the scheme has a permutation.
  explicit QuantizedMatrix(QuantizedRows values, std::vector<std::int32_t> column_order = {});

  void fill(Range rows, QuantizedRows& out, std::int64_t at) const override;
  std::span<const std::int32_t> column_order() const override { return order_; }

 private:
  QuantizedRows values_;
  std::vector<std::int32_t> order_;
};

}  // namespace kbit::quant
