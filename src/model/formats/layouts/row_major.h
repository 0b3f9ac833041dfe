// The layout of compressed-tensors, FP8, MXFP4 and ModelOpt. Each row of codes is a bit stream, and
// the scales are a row-major grid with an entry for each block of rows and columns:
//
//   w[n, k] = factor · scales[n / block_rows, k / block_cols] · (value(codes[n, k]) - zero point)
//
// The blocks at the edges may be partial.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "model/formats/stored_matrix.h"
#include "model/formats/tensor_claims.h"

namespace kbit {

struct RowMajorType {
  /// The extent of a block that spans all rows, or all columns.
  static constexpr int kWhole = std::numeric_limits<int>::max();

  Codes codes;
  int bits;
  int block_rows = 1;
  int block_cols = kWhole;
  bool has_zero_points = false;
  /// Whether scales that are labelled uint8 are E8M0. Otherwise that label is refused.
  bool has_e8m0_scales = false;

  bool operator==(const RowMajorType&) const = default;

  StoredType stored_type(std::int64_t cols) const;
  /// Whether a tensor has the type and shape of the scales of a matrix of this size.
  bool fits_scales(const StoredTensor& scales, std::int64_t rows, std::int64_t cols) const;
  const StoredTensor& claim_scales(TensorClaims& claims, const std::string& name, std::int64_t rows,
                                   std::int64_t cols) const;
};

inline constexpr RowMajorType kFp8PerRow{Codes::e4m3, 8};
inline constexpr RowMajorType kFp8PerTensor{Codes::e4m3, 8, RowMajorType::kWhole};
inline constexpr RowMajorType kMxfp8Blocks{Codes::e4m3, 8, 1, 32, false, true};
inline constexpr RowMajorType kMxfp4Blocks{Codes::e2m1, 4, 1, 32, false, true};
inline constexpr RowMajorType kNvfp4Blocks{Codes::e2m1, 4, 1, 16};

/// The tensors of one matrix, whose types and shapes have been checked.
struct RowMajorTensors {
  /// An int8 tensor holds two's complement. Other integer codes are biased by 2^(bits - 1).
  StoredTensor codes;
  StoredTensor scales;
  /// Where the matrix starts among the rows that the scales cover.
  std::int64_t first_row = 0;
  float factor = 1;
  /// One for each scale: int8, or biased codes whose int32 bit streams run down the columns.
  std::optional<StoredTensor> zero_points;
  /// See claim_column_order.
  std::vector<std::int32_t> column_order;
};

/// `stored` is what `type.stored_type(cols)` gives, or the same scheme under another label.
std::shared_ptr<const StoredMatrix> make_row_major(const RowMajorType& type, StoredType stored,
                                                   std::int64_t rows, std::int64_t cols,
                                                   RowMajorTensors tensors);

}  // namespace kbit
