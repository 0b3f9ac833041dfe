#include "backend/cpu/panel_writer.h"

#include <bit>
#include <cmath>
#include <numeric>

namespace kbit::cpu {
namespace {

/// How many of a block's columns always share a scale.
int scale_run(const MatrixFormat& format) {
  const QuantScheme& scheme = format.scheme;
  const bool is_whole_row = scheme.group_size >= format.cols && !is_bitsandbytes(scheme);
  return is_whole_row ? kBlock : std::gcd(scheme.group_size, kBlock);
}

Layout dense_layout(const MatrixFormat& format) {
  if (format.dense_type() == DType::float32) return Layout::float32;
  return format.dense_type() == DType::bfloat16 ? Layout::bfloat16 : Layout::float16;
}

/// Whether Layout::groups can hold the scheme. Full-range bytes need groups of at least 32.
bool fits_groups(const QuantScheme& scheme, int run) {
  if (scheme.has_offset && scheme.codes != Codes::integer) return false;
  return scheme.codes != Codes::e4m3 && scheme.bits != 7 && run >= (spans_a_byte(scheme) ? 32 : 16);
}

Layout layout_for(const MatrixFormat& format) {
  const QuantScheme& scheme = format.scheme;
  const bool fast = format.compute == Compute::fast;
  if (!format.is_quantized()) {
    const bool has_planes = fast && format.may_quantize && format.cols % kBlock == 0;
    return has_planes ? Layout::bit_planes : dense_layout(format);
  }
  if (scheme.codes == Codes::llm_int8)
    return format.is_llm_int8() ? Layout::int8 : dense_layout(format);
  const int run = scale_run(format);
  const bool is_table = scheme.bits == 4 && !scheme.has_offset && run >= kBlock / 2;
  if (!fast)
    return is_table && !scheme.has_permutation ? Layout::exact_codes : dense_layout(format);
  if (is_bitsandbytes(scheme)) return is_table ? Layout::codes : dense_layout(format);
  if (!fits_groups(scheme, run)) return Layout::int8;
  // Everything that a GGUF file may mix in one group takes the same form of input.
  if (run < kBlock || scheme.has_offset || scheme.codes == Codes::iq4) return Layout::groups;
  if (scheme.bits == 8) return Layout::int8;
  return is_table ? Layout::codes : Layout::groups;
}

}  // namespace

BlockLayout::BlockLayout(const MatrixFormat& format) : layout(layout_for(format)) {
  const QuantScheme& scheme = format.scheme;
  switch (layout) {
    case Layout::codes:
    case Layout::exact_codes:
      word_bytes = kBlock / 2;
      scale_bytes = layout == Layout::codes ? 2 : 4;
      parts = kBlock / scale_run(format);
      break;
    case Layout::groups:
      word_bytes = kBlock / 8 * std::int64_t{scheme.bits};
      scale_bytes = scheme.has_super_blocks ? 1 : 2;
      parts = std::max(kBlock / scale_run(format), 2);
      offsets = scheme.has_offset ? parts : 0;
      if (scheme.has_super_blocks) side_bytes_per_super_block = scheme.has_offset ? 4 : 2;
      break;
    case Layout::int8:
      is_requantized = !format.is_llm_int8() && !fits_groups(scheme, scale_run(format));
      word_bytes = kBlock;
      scale_bytes = 2;
      parts = 1;
      break;
    case Layout::bit_planes:
      word_bytes = kBlock - kBlock / 4;
      scale_bytes = 2;
      parts = 1;
      side_bytes_per_super_block = kSuperBlock / 4;
      break;
    default:
      word_bytes = kBlock * static_cast<std::int64_t>(size_of(format.dense_type()));
  }
}

float scale_unit_for(std::span<const float> scales) {
  auto largest = std::bit_cast<std::int32_t>(1e-30F);
  for (const float scale : scales)
    largest = std::max(largest, std::bit_cast<std::int32_t>(scale) & 0x7F800000);
  return std::ldexp(1.0F, (largest >> 23) - 127 - 14);
}

void put_evens_first(std::span<std::uint64_t> words) {
  const auto evens = [](std::uint64_t x) {
    x &= 0x00FF00FF00FF00FF;
    x = (x | x >> 8) & 0x0000FFFF0000FFFF;
    return (x | x >> 16) & 0xFFFFFFFF;
  };
  for (std::uint64_t& word : words) word = evens(word) | evens(word >> 8) << 32;
}

}  // namespace kbit::cpu
