#include "backend/cuda/kernels/offload.h"
#include "backend/cuda/kernels/program.h"
#include "backend/cuda/kernels/vec8.h"

namespace kbit::cuda {
namespace {

/// One row's part of a block. Neighbouring threads have neighbouring rows, and so read neighbouring
/// words.
class StreamedRow {
 public:
  KBIT_DEVICE StreamedRow(const StreamedMatrix& matrix, int row, int block)
      : matrix_(matrix),
        lane_(row % matrix.panel_rows),
        block_number_(std::int64_t{row / matrix.panel_rows} * matrix.blocks + block),
        block_(matrix.data + block_number_ * matrix.panel_rows * matrix.row_bytes),
        row_scale_(matrix.row_scales != nullptr ? matrix.row_scales[row] : 1) {}

  /// The weights of the columns 8 · `vector` to 8 · `vector` + 7 of the block.
  KBIT_DEVICE Vec8 weights(int vector) const {
    Vec8 vec;
    if (matrix_.layout == cpu::Layout::float32) {
      each([&](int i) { vec[i] = at<float>(block_, vector * 8 + i); });
    } else if (matrix_.layout == cpu::Layout::float16) {
      each([&](int i) { vec[i] = half_at(block_, vector * 8 + i); });
    } else if (matrix_.layout == cpu::Layout::bfloat16) {
      each([&](int i) { vec[i] = unpack<BFloat16>(word(vector * 4 + i / 2) >> i % 2 * 16); });
    } else {
      vec = matrix_.layout == cpu::Layout::int8 ? signed_bytes(vector) : code_values(vector);
      const int part = vector * matrix_.parts / 8;
      const float scale = row_scale_ * group_value(0, part);
      const float offset = matrix_.has_offsets ? row_scale_ * group_value(1, part) : 0;
      each([&](int i) { vec[i] = vec[i] * scale + offset; });
    }
    return vec;
  }

 private:
  /// This row's element of line number `line`, where a line has one for each row of the panel.
  template <class T>
  KBIT_DEVICE T at(const void* lines, std::int64_t line) const {
    return static_cast<const T*>(lines)[line * matrix_.panel_rows + lane_];
  }
  KBIT_DEVICE float half_at(const void* lines, std::int64_t line) const {
    return unpack<Float16>(at<std::uint16_t>(lines, line));
  }
  KBIT_DEVICE std::uint32_t word(int index) const { return at<std::uint32_t>(block_, index); }

  KBIT_DEVICE Vec8 signed_bytes(int vector) const {
    const std::uint32_t evens = word(2 * vector);
    const std::uint32_t odds = word(2 * vector + 1);
    Vec8 vec;
    each([&](int i) {
      vec[i] = static_cast<std::int8_t>((i % 2 == 0 ? evens : odds) >> i / 2 * 8);
    });
    return vec;
  }

  /// The word of a plane that holds a vector's bits, shifted so that they start each byte.
  KBIT_DEVICE std::uint32_t plane_word(int first_word, int width, int vector) const {
    return word(first_word + (vector & (2 * width - 1))) >> (vector & -2 * width);
  }

  KBIT_DEVICE Vec8 code_values(int vector) const {
    const int low_bits = matrix_.low_bits;
    const int high_bits = matrix_.high_bits;
    const std::uint32_t low = plane_word(0, low_bits, vector);
    const std::uint32_t high = high_bits != 0 ? plane_word(2 * low_bits, high_bits, vector) : 0;
    Vec8 vec;
    each([&](int i) {
      const auto bits = [i](std::uint32_t plane, int width) {
        return plane >> (i / 2 * 8 + (i % 2 == 0 ? width : 0)) & ((1U << width) - 1);
      };
      const std::uint32_t code = bits(low, low_bits) | bits(high, high_bits) << low_bits;
      vec[i] =
          matrix_.has_table ? matrix_.values[code] : static_cast<float>(code) + matrix_.values[0];
    });
    return vec;
  }

  /// A group's scale if `kind` is 0, and its offset if that is 1.
  KBIT_DEVICE float group_value(int kind, int part) const {
    const std::byte* lines = block_ + matrix_.panel_rows * matrix_.code_bytes;
    const int line = kind * matrix_.parts + part;
    if (matrix_.layout == cpu::Layout::exact_codes) return at<float>(lines, line);
    if (matrix_.steps == nullptr) return half_at(lines, line);
    const std::int64_t super_block = block_number_ / (kSuperBlock / cpu::kBlock);
    return static_cast<float>(at<std::int8_t>(lines, line)) *
           half_at(matrix_.steps, super_block * (matrix_.has_offsets ? 2 : 1) + kind);
  }

  const StreamedMatrix& matrix_;
  int lane_;
  std::int64_t block_number_;
  const std::byte* block_;
  float row_scale_;
};

KBIT_DEVICE void dequantize_streamed(const DequantizeStreamed& a) {
  const StreamedMatrix& matrix = a.matrices[block_index().y];
  const auto row = static_cast<int>(flat_index() % matrix.padded_rows);
  const auto block = static_cast<int>(flat_index() / matrix.padded_rows);
  if (block >= matrix.blocks) return;
  const Rows target = matrix.target;
  const int cols = row < matrix.rows ? matrix.cols : 0;
  const StreamedRow source(matrix, row < matrix.rows ? row : 0, block);
  for (int vector = 0; vector < cpu::kBlock / kVecSize; ++vector) {
    const int col = block * cpu::kBlock + vector * kVecSize;
    Vec8 vec = source.weights(vector);
    each([&](int i) { vec[i] = col + i < cols ? vec[i] : 0; });
    if (matrix.order == nullptr) {
      store_aligned(target.at(row, col), target.dtype, vec);
      continue;
    }
    each([&](int i) {
      store_value(target, row, col + i < cols ? matrix.order[col + i] : col + i, vec[i]);
    });
  }
}

KBIT_DEVICE void fence(const Fence& /*arguments*/) {}

}  // namespace

void add_offload_kernels(KernelTable& table) {
  // Only a launch without overlap is sure to see what another stream or the host has written.
  add_kernel<dequantize_streamed>(table);
  table.back().may_overlap = false;
  add_kernel<fence>(table);
  table.back().may_overlap = false;
}

}  // namespace kbit::cuda
