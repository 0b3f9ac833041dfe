#include "quant/symmetric.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "quant/grids.h"

namespace kbit::quant {
namespace {

template <class Grid>
void choose_group_codes(std::span<const float> group, float scale, std::uint8_t* codes,
                        std::span<const float> dither) {
  // Compilers narrow a run of 32 integers to bytes with a few vector instructions.
  constexpr size_t kRun = 32;
  const lanes::Floats inverse = inverse_of(lanes::all(scale));
  size_t first = 0;
  for (; dither.empty() && first + kRun <= group.size(); first += kRun) {
    int wide[kRun];
    for (size_t i = 0; i < kRun; i += lanes::kCount) {
      const lanes::Ints some = Grid::nearest_code(lanes::load(&group[first + i]) * inverse);
      std::memcpy(&wide[i], &some, sizeof(some));
    }
    for (size_t i = 0; i < kRun; ++i) codes[first + i] = static_cast<std::uint8_t>(wide[i]);
  }
  for (; first < group.size(); first += lanes::kCount) {
    const lanes::Ints some = Grid::nearest_code(round_on(Grid(), group, first, inverse, dither));
    for (size_t lane = 0; lane < lanes::kCount && first + lane < group.size(); ++lane)
      codes[first + lane] = static_cast<std::uint8_t>(some[lane]);
  }
}

}  // namespace

void absmax_scales(std::span<const float> weights, Storage storage, int group_size, float* scales) {
  with_grid(storage, [&](const auto& grid) {
    for (size_t first = 0; first < weights.size(); first += group_size)
      *scales++ = grid.absmax_scale(range_of(weights.subspan(first, group_size)));
  });
}

void round_scales(std::span<float> scales, DType dtype) {
  // Other programs divide by the scales.
  const float least = dtype == DType::float16 ? 0x1p-24F : 0x1p-100F;
  for (float& scale : scales) scale = std::fabs(scale) < least ? least : scale;
  std::vector<std::byte> stored(scales.size() * size_of(dtype));
  round_into(scales, dtype, stored.data());
}

void choose_symmetric_codes(std::span<const float> weights, Storage storage, int group_size,
                            const float* scales, std::uint8_t* codes,
                            std::span<const float> dither) {
  KBIT_CHECK(is_symmetric(storage));
  const bool is_int4 = storage == Storage::w4a16;
  lanes::run([&] {
    for (size_t first = 0; first < weights.size(); first += group_size, ++scales) {
      const auto group = weights.subspan(first, group_size);
      const auto offsets = dither.empty() ? dither : dither.subspan(first, group_size);
      is_int4 ? choose_group_codes<Int4Grid>(group, *scales, codes + first, offsets)
              : choose_group_codes<E4m3Grid>(group, *scales, codes + first, offsets);
    }
  });
}

}  // namespace kbit::quant
