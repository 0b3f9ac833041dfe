#include "backend/emulator/instructions.h"

#include <bit>
#include <cstring>
#include <type_traits>

#include "backend/emulator/blocks.h"

namespace kbit::emulator {
namespace {

using cuda::Words;

/// Has `Operation(lanes)` run with each lane's `own`.
template <auto Operation, class Operands>
void meet(Operands& own) {
  meet_warp(&own, [](WarpOperands lanes) {
    Operation([&](int lane) -> Operands& { return *static_cast<Operands*>(lanes[lane]); });
  });
}

struct Exchange {
  std::uint32_t given;
  int from_lane;
  std::uint32_t received;
};

struct MatrixLoad {
  const Words* row;
  Words loaded;
};

struct Product {
  float* c;
  Words a;
  std::uint32_t b[2];
};

constexpr auto kShuffle = [](const auto& lane) {
  for (int i = 0; i < 32; ++i) lane(i).received = lane(lane(i).from_lane & 31).given;
};

constexpr auto kBallot = [](const auto& lane) {
  std::uint32_t votes = 0;
  for (int i = 0; i < 32; ++i) votes |= lane(i).given << i;
  for (int i = 0; i < 32; ++i) lane(i).received = votes;
};

template <bool Transposed>
constexpr auto kLoadMatrices = [](const auto& lane) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    std::uint16_t m[8][8];
    for (int row = 0; row < 8; ++row)
      std::memcpy(m[row], lane(8 * matrix + row).row, sizeof m[row]);
    for (int i = 0; i < 32; ++i) {
      const auto at = [&](int k) -> std::uint32_t {
        return Transposed ? m[k][i / 4] : m[i / 4][k];
      };
      lane(i).loaded[matrix] = at(i % 4 * 2) | at(i % 4 * 2 + 1) << 16;
    }
  }
};

template <class Half>
constexpr auto kMultiplyAdd = [](const auto& lane) {
  float a[16][16];
  float b[16][8];
  for (int i = 0; i < 32; ++i) {
    const int group = i >> 2;
    const int pair = i % 4 * 2;
    for (int e = 0; e < 8; ++e) {
      const int row = e < 2 || (e >= 4 && e < 6) ? group : group + 8;
      a[row][pair + (e & 1) + (e >= 4 ? 8 : 0)] = unpack<Half>(lane(i).a[e / 2] >> e % 2 * 16);
    }
    for (int e = 0; e < 4; ++e)
      b[pair + (e & 1) + (e >= 2 ? 8 : 0)][group] = unpack<Half>(lane(i).b[e / 2] >> e % 2 * 16);
  }
  for (int row = 0; row < 16; ++row) {
    float sums[8] = {};
    for (int k = 0; k < 16; ++k) {
      for (int col = 0; col < 8; ++col) sums[col] += a[row][k] * b[k][col];
    }
    for (int col = 0; col < 8; ++col)
      lane(row % 8 * 4 + col / 2).c[row / 8 * 2 + col % 2] += sums[col];
  }
};

}  // namespace

std::uint32_t shuffle_word(std::uint32_t word, int from_lane) {
  Exchange own{word, from_lane};
  meet<kShuffle>(own);
  return own.received;
}

std::uint32_t ballot(bool vote) {
  Exchange own{vote ? 1U : 0U};
  meet<kBallot>(own);
  return own.received;
}

template <bool Transposed>
Words load_matrices(const Words* row) {
  const auto offset =
      static_cast<size_t>(reinterpret_cast<const std::byte*>(row) - running.shared.data());
  if (offset >= running.shared.size() || offset % sizeof(Words) != 0)
    fault("a matrix's row is not 16 aligned bytes of shared memory");
  MatrixLoad own{row};
  meet<kLoadMatrices<Transposed>>(own);
  return own.loaded;
}

template <class Half>
void multiply_add(float (&c)[4], const Words& a, std::uint32_t b0, std::uint32_t b1) {
  if (std::is_same_v<Half, BFloat16> && running.capability < 80)
    fault("bfloat16 products need compute capability 8.0");
  Product own{c, a, {b0, b1}};
  meet<kMultiplyAdd<Half>>(own);
}

template <class Half, bool ByRows>
void start_warpgroup_mma(float (*c)[4], const Words& a, const Words* b) {
  const auto start =
      static_cast<size_t>(reinterpret_cast<const std::byte*>(b) - running.shared.data());
  if (start % 1024 > (ByRows ? 96 : 0) || start + (ByRows ? 4000 : 2048) > running.shared.size())
    fault("a warpgroup's operand does not start a swizzled tile in shared memory");
  const auto element = [&](size_t k, size_t n) -> std::uint32_t {
    const size_t offset = start + (ByRows ? 128 * n + 2 * k : 128 * k + 2 * n);
    std::uint16_t half = 0;
    std::memcpy(&half, &running.shared[offset ^ (offset >> 7 & 7) << 4], sizeof half);
    return half;
  };
  const int lane = running.thread % 32;
  for (int block = 0; block < (ByRows ? 4 : 8); ++block) {
    const auto pair = [&](int k) {
      const int n = 8 * block + lane / 4;
      return element(k, n) | element(k + 1, n) << 16;
    };
    multiply_add<Half>(c[block], a, pair(lane % 4 * 2), pair(lane % 4 * 2 + 8));
  }
}

template <class Half>
std::uint32_t pack(float first, float second) {
  const auto bits = [](float x) -> std::uint32_t {
    return std::is_same_v<Half, Float16> ? to_float16(x).bits : to_bfloat16(x).bits;
  };
  return bits(first) | bits(second) << 16;
}

template <class Half>
float unpack(std::uint32_t word) {
  if (std::is_same_v<Half, BFloat16>) return std::bit_cast<float>(word << 16);
  return to_float(Float16{static_cast<std::uint16_t>(word)});
}

template Words load_matrices<false>(const Words*);
template Words load_matrices<true>(const Words*);
template void multiply_add<Float16>(float (&)[4], const Words&, std::uint32_t, std::uint32_t);
template void multiply_add<BFloat16>(float (&)[4], const Words&, std::uint32_t, std::uint32_t);
template void start_warpgroup_mma<Float16, false>(float (*)[4], const Words&, const Words*);
template void start_warpgroup_mma<Float16, true>(float (*)[4], const Words&, const Words*);
template void start_warpgroup_mma<BFloat16, false>(float (*)[4], const Words&, const Words*);
template void start_warpgroup_mma<BFloat16, true>(float (*)[4], const Words&, const Words*);
template std::uint32_t pack<Float16>(float, float);
template std::uint32_t pack<BFloat16>(float, float);
template float unpack<Float16>(std::uint32_t);
template float unpack<BFloat16>(std::uint32_t);

}  // namespace kbit::emulator
