// Writes rows into the layouts of packed_matrix.h.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {

inline bool is_bitsandbytes(const QuantScheme& scheme) {
  return scheme.codes == Codes::nf4 || scheme.codes == Codes::fp4;
}

/// Whether the values of the codes need the whole range of int8.
inline bool spans_a_byte(const QuantScheme& scheme) {
  return scheme.bits == 8 || scheme.codes == Codes::iq4;
}

/// Which layout a matrix gets, and what one row takes in each of its blocks.
struct BlockLayout {
  explicit BlockLayout(const MatrixFormat& format);

  std::int64_t row_bytes() const { return word_bytes + scale_bytes * (parts + offsets); }

  Layout layout;
  /// Whether a quantized matrix's own codes have no kernel, so that it is rounded to int8.
  bool is_requantized = false;
  std::int64_t word_bytes = 0;
  /// The size of a scale or an offset, and how many there are of each.
  int scale_bytes = 0;
  int parts = 0;
  int offsets = 0;
  /// What is stored apart, after the whole matrix: the 2-bit plane of Layout::bit_planes, or the
  /// steps of Layout::groups.
  std::int64_t side_bytes_per_super_block = 0;
};

/// Threads may write different panels at once.
class PanelWriter {
 public:
  PanelWriter(const CpuMatrix& matrix, int panel_rows)
      : packed_(matrix.packed),
        rows_(panel_rows),
        block_(matrix.format()),
        block_bytes_(rows_ * block_.row_bytes()) {}

  void put_words(std::int64_t row, const void* source, std::int64_t bytes) const {
    const auto* from = static_cast<const std::byte*>(source);
    packed_.layout == Layout::float16 ? scatter<2>(row, from, bytes) : scatter<4>(row, from, bytes);
  }

  /// For a layout with one scale in each block.
  void put_scales(std::int64_t row, std::span<const Float16> scales) const {
    std::byte* block = panel_of(row) + rows_ * block_.word_bytes;
    for (const Float16 scale : scales) {
      reinterpret_cast<Float16*>(block)[row % rows_] = scale;
      block += block_bytes_;
    }
  }

 private:
  std::byte* panel_of(std::int64_t row) const {
    return packed_.data + row / rows_ * packed_.blocks * block_bytes_;
  }

  template <std::int64_t Word>
  void scatter(std::int64_t row, const std::byte* from, std::int64_t bytes) const {
    const std::int64_t stride = rows_ * Word;
    const std::int64_t words = block_.word_bytes;
    const std::int64_t block_bytes = block_bytes_;
    for (std::byte* block = panel_of(row) + row % rows_ * Word; bytes > 0; block += block_bytes) {
      const std::int64_t count = std::min(bytes, words);
      for (std::int64_t i = 0; i < count / Word; ++i) {
        std::memcpy(block + i * stride, from + i * Word, Word);
      }
      if (count % Word != 0) {
        std::memcpy(block + count / Word * stride, from + count / Word * Word, count % Word);
      }
      from += count;
      bytes -= count;
    }
  }

  const PackedMatrix& packed_;
  std::int64_t rows_;
  BlockLayout block_;
  std::int64_t block_bytes_;
};

/// The power of two that puts the largest of `scales` near the top of float16's range.
float scale_unit_for(std::span<const float> scales);
/// Reorders each eight bytes to 0 2 4 6 1 3 5 7.
void put_evens_first(std::span<std::uint64_t> words);

}  // namespace kbit::cpu
