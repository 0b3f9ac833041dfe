#include "quant/slicing.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace kbit::quant {
namespace {

std::vector<std::int64_t> row_numbers(std::span<const Range> runs) {
  std::vector<std::int64_t> numbers;
  for (const Range& run : runs) {
    for (std::int64_t row = run.first; row < run.end(); ++row) numbers.push_back(row);
  }
  return numbers;
}

}  // namespace

int sliced_block_size(int block_size, std::int64_t all_cols, Range cols) {
  return static_cast<int>(
      std::gcd(std::gcd<std::int64_t>(block_size, all_cols), std::gcd(cols.first, cols.count)));
}

FourBitMatrix slice(const FourBitMatrix& whole, std::span<const Range> rows, Range cols) {
  const std::vector<std::int64_t> sources = row_numbers(rows);
  const int block_size = sliced_block_size(whole.block_size, whole.cols, cols);
  FourBitMatrix part{.storage = whole.storage, .block_size = block_size};
  part.reshape(std::ssize(sources), cols.count);
  for (std::int64_t row = 0; row < part.rows; ++row) {
    const std::int64_t from = sources[row] * whole.cols + cols.first;
    const std::int64_t to = row * cols.count;
    for (std::int64_t i = 0; i < cols.count; i += block_size)
      part.scales[(to + i) / block_size] = whole.scales[(from + i) / whole.block_size];
    if (block_size > 1) {
      std::copy_n(&whole.codes[from / 2], cols.count / 2, &part.codes[to / 2]);
      continue;
    }
    const auto shift_of = [](std::int64_t index) { return index % 2 == 0 ? 4 : 0; };
    for (std::int64_t i = 0; i < cols.count; ++i) {
      const int code = whole.codes[(from + i) / 2] >> shift_of(from + i) & 15;
      part.codes[(to + i) / 2] |= code << shift_of(to + i);
    }
  }
  return part;
}

Int8Matrix slice(const Int8Matrix& whole, std::span<const Range> rows, Range cols,
                 std::int64_t padding) {
  const std::vector<std::int64_t> sources = row_numbers(rows);
  Int8Matrix part;
  part.reshape(std::ssize(sources), cols.count + padding);
  for (std::int64_t row = 0; row < part.rows; ++row) {
    part.scales[row] = whole.scales[sources[row]];
    std::copy_n(&whole.codes[sources[row] * whole.cols + cols.first], cols.count,
                &part.codes[row * part.cols]);
  }
  return part;
}

}  // namespace kbit::quant
