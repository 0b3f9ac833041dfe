#include "formats/gguf/recode.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <mutex>
#include <numeric>
#include <vector>

#include "formats/gguf/blocks.h"
#include "quant/dither.h"

namespace kbit::gguf {
namespace {

quant::QuantizedRows unpack_blocks(Type type, std::span<const std::byte> blocks,
                                   std::int64_t weights) {
  quant::QuantizedRows row;
  quantized_source({.type = type, .shape = {weights}, .bytes = blocks})->read({0, 1}, row);
  return row;
}

/// What recoding needs to know of a type.
struct CodeBook {
  explicit CodeBook(Type type) : values(code_values(scheme_of(type))), places(block_size(type)) {
    const int levels = 1 << scheme_of(type).bits;
    sorted.resize(levels);
    std::iota(sorted.begin(), sorted.end(), 0);
    std::ranges::stable_sort(sorted, {}, [&](std::uint8_t code) { return values[code]; });
    for (int rank = 0; rank < levels; ++rank) ranks[sorted[rank]] = rank;
    find_places(type);
  }

  /// In every type, each bit of a code is one bit of the block or its inverse. Setting the bits of
  /// a block one at a time shows which, so the layouts need no second description.
  void find_places(Type type) {
    const int weights = block_size(type);
    std::vector<std::byte> block(bytes_of(type, weights));
    const quant::QuantizedRows blank = unpack_blocks(type, block, weights);
    for (int bit = 0; bit < 8 * std::ssize(block); ++bit) {
      block[bit / 8] = std::byte{1} << bit % 8;
      const quant::QuantizedRows probe = unpack_blocks(type, block, weights);
      block[bit / 8] = {};
      for (int i = 0; i < weights; ++i) {
        const unsigned changed = probe[0].codes[i] ^ blank[0].codes[i];
        if (changed != 0) places[i][std::countr_zero(changed)] = bit;
      }
    }
  }

  std::array<float, 256> values;
  /// The codes in the order of their values, and each code's place in that order.
  std::vector<std::uint8_t> sorted;
  std::array<int, 256> ranks{};
  /// For each weight of a block, and each bit of its code: the bit of the block that holds it.
  std::vector<std::array<int, 8>> places;
};

const CodeBook& code_book_of(Type type) {
  static std::mutex mutex;
  static std::map<Type, CodeBook> books;
  const std::scoped_lock lock(mutex);
  return books.try_emplace(type, type).first->second;
}

/// Chooses a code for `level`, searching from `code`. `dither` lies between -1/2 and 1/2.
std::uint8_t round_stochastically(const CodeBook& book, std::uint8_t code, float level,
                                  float dither) {
  const auto value_at = [&](int rank) { return book.values[book.sorted[rank]]; };
  const int last = static_cast<int>(book.sorted.size()) - 1;
  int lower = std::min(book.ranks[code], last - 1);
  while (lower > 0 && value_at(lower) > level) --lower;
  while (lower < last - 1 && value_at(lower + 1) <= level) ++lower;
  const float gap = value_at(lower + 1) - value_at(lower);
  const int rank = level - value_at(lower) > (0.5F + dither) * gap ? lower + 1 : lower;
  // A table may have two codes for zero.
  return value_at(rank) == book.values[code] ? code : book.sorted[rank];
}

}  // namespace

void recode(Type type, std::span<float> values, std::byte* blocks, std::int64_t first) {
  const CodeBook& book = code_book_of(type);
  const std::int64_t count = std::ssize(values);
  quant::QuantizedRows unpacked = unpack_blocks(type, {blocks, bytes_of(type, count)}, count);
  const quant::QuantizedRow row = unpacked[0];
  const int group_size = unpacked.scheme().group_size;
  const auto weights = static_cast<std::int64_t>(book.places.size());
  const std::uint64_t block_bytes = bytes_of(type, weights);
  const float lowest = book.values[book.sorted.front()];
  const float highest = book.values[book.sorted.back()];
  const quant::Dither dither{.amplitude = 1};
  double clipping_error = 0;
  double rounding_error = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const float scale = row.scales[i / group_size];
    const float wanted = values[i] - (row.offsets != nullptr ? row.offsets[i / group_size] : 0);
    const float level = scale != 0 ? std::clamp(wanted / scale, lowest, highest) : 0;
    const std::uint8_t code =
        scale != 0 ? round_stochastically(book, row.codes[i], level, dither.at(first + i))
                   : row.codes[i];
    clipping_error += std::pow(wanted - level * scale, 2);
    rounding_error += std::pow((book.values[code] - level) * scale, 2);
    for (unsigned changed = code ^ row.codes[i]; changed != 0; changed &= changed - 1) {
      const int bit = book.places[i % weights][std::countr_zero(changed)];
      blocks[i / weights * block_bytes + bit / 8] ^= std::byte{1} << bit % 8;
    }
    row.codes[i] = code;
  }
  // A row in which few codes change has little rounding error too, so a step must be at stake.
  const float step = std::fabs(row.scales[0]) * (highest - lowest) / book.sorted.size();
  if (can_encode(type) && clipping_error > std::max<double>(rounding_error, step * step))
    return encode(type, values, blocks);
  unpacked.dequantize(0, values.data());
}

}  // namespace kbit::gguf
