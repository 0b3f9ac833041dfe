#include "quant/four_bit.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/arithmetic.h"
#include "base/lanes.h"

namespace kbit::quant {

void FourBitMatrix::reshape(std::int64_t new_rows, std::int64_t new_cols) {
  rows = new_rows;
  cols = new_cols;
  codes.resize((rows * cols + 1) / 2);
  scales.resize((rows * cols + block_size - 1) / block_size);
}

bool is_block_size(int size) {
  return size >= 32 && size <= 4096 && (size & (size - 1)) == 0;
}

void quantize_blocks(std::span<const float> weights, const CodeBook& book, int block_size,
                     std::uint8_t* codes, float* scales) {
  const auto full = static_cast<size_t>(block_size);
  for (size_t first = 0; first < weights.size(); first += full) {
    const auto block = weights.subspan(first, std::min(full, weights.size() - first));
    float largest = 0;
    for (const float w : block) largest = std::isnan(w) ? w : std::max(largest, std::fabs(w));
    const float divisor = std::max(largest, kMinScale);

    // bitsandbytes divides in a short block, and multiplies by the reciprocal elsewhere.
    const bool is_short = block.size() < full;
    *scales++ = is_short ? divisor : largest;
    const auto code_at = [&](size_t i) {
      const float w = i < block.size() ? block[i] : 0;
      const float x = is_short ? w / divisor : w * (1 / divisor);
      return book.ranked[std::ranges::count_if(book.thresholds, [x](float t) { return x > t; })];
    };
    for (size_t i = 0; i < block.size(); i += 2) {
      *codes++ = static_cast<std::uint8_t>(code_at(i) << 4 | code_at(i + 1));
    }
  }
}

void dequantize(const FourBitView& matrix, std::int64_t first, std::span<float> weights) {
  const CodeBook& book = code_book(matrix.storage);
  const int shift = std::countr_zero(static_cast<unsigned>(matrix.block_size));
  const std::int64_t last = first + std::ssize(weights);
  lanes::run([&] {
    float* weight = weights.data();
    std::int64_t i = first;
    const auto one_by_one = [&](std::int64_t end) {
      for (; i < end; ++i) {
        const int code = matrix.codes[i / 2] >> (i % 2 == 0 ? 4 : 0) & 15;
        *weight++ = book.values[code] * matrix.scales[i >> shift];
      }
    };
    one_by_one(std::min(last, round_up(first, lanes::kCount)));
    for (; i + lanes::kCount <= last; i += lanes::kCount, weight += lanes::kCount) {
      int word = 0;
      std::memcpy(&word, matrix.codes + (i >> 1), sizeof(word));
      const lanes::Ints codes = (word + lanes::Ints{}) >> lanes::Ints{4, 0, 12, 8, 20, 16, 28, 24};
      lanes::store(lanes::look_up(book.values, codes) * matrix.scales[i >> shift], weight);
    }
    one_by_one(last);
  });
}

void dequantize(const FourBitMatrix& matrix, std::int64_t first, std::span<float> weights) {
  dequantize({matrix.storage, matrix.block_size, matrix.codes.data(), matrix.scales.data()}, first,
             weights);
}

void FourBitSource::fill(Range rows, QuantizedRows& out, std::int64_t at) const {
  const std::int64_t first = rows.first * cols();
  const std::int64_t count = rows.count * cols();
  const std::uint8_t* __restrict pairs = matrix_.codes.data() + (first + 1) / 2;
  std::uint8_t* __restrict codes = out[at].codes + first % 2;
  // With an odd width, a row may start and end inside a byte.
  if (first % 2 != 0) codes[-1] = pairs[-1] & 15;
  const std::int64_t rest = count - first % 2;
  for (std::int64_t i = 0; i < rest / 2; ++i) {
    codes[2 * i] = pairs[i] >> 4;
    codes[2 * i + 1] = pairs[i] & 15;
  }
  if (rest % 2 != 0) codes[rest - 1] = pairs[rest / 2] >> 4;

  const int shift = std::countr_zero(static_cast<unsigned>(matrix_.block_size));
  float* scales = out[at].scales;
  for (std::int64_t i = 0; i < count; i += scheme().group_size)
    *scales++ = matrix_.scales[(first + i) >> shift];
}

}  // namespace kbit::quant
