// The small values that kernels and the hardware's instructions exchange.
#pragma once

#include <cstdint>

namespace kbit::cuda {

struct Place {
  int x;
  int y;
  int z;
};

/// 16 bytes, the widest load or store of a thread.
struct alignas(16) Words {
  std::uint32_t words[4];

  constexpr std::uint32_t& operator[](int i) { return words[i]; }
  constexpr std::uint32_t operator[](int i) const { return words[i]; }
};

}  // namespace kbit::cuda
