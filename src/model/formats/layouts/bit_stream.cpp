#include "model/formats/layouts/bit_stream.h"

#include <array>
#include <type_traits>

namespace kbit {
namespace {

template <int Bits>
void unpack_stream(const std::uint8_t* __restrict packed, std::int64_t count,
                   std::uint8_t* __restrict codes) {
  constexpr int kMask = (1 << Bits) - 1;
  // A unit is the fewest codes that take whole bytes. The compiler vectorizes one-byte units.
  constexpr int kCodes = 8 % Bits == 0 ? 8 / Bits : 8;
  constexpr int kBytes = kCodes * Bits / 8;
  const std::int64_t units = count / kCodes;
  for (std::int64_t i = 0; i < units; ++i) {
    std::conditional_t<kBytes == 1, std::uint8_t, std::uint64_t> unit = packed[i * kBytes];
    for (int byte = 1; byte < kBytes; ++byte)
      unit |= std::uint64_t{packed[i * kBytes + byte]} << 8 * byte;
    for (int j = 0; j < kCodes; ++j) codes[i * kCodes + j] = unit >> j * Bits & kMask;
  }
  for (std::int64_t i = units * kCodes; i < count; ++i) {
    const std::int64_t bit = i * Bits;
    codes[i] = (packed[bit / 8] | packed[(bit + Bits - 1) / 8] << 8) >> bit % 8 & kMask;
  }
}

}  // namespace

void unpack_codes(const std::byte* packed, int bits, std::int64_t count, std::uint8_t* codes) {
  static constexpr std::array kByBits{&unpack_stream<2>, &unpack_stream<3>, &unpack_stream<4>,
                                      &unpack_stream<5>, &unpack_stream<6>, &unpack_stream<7>,
                                      &unpack_stream<8>};
  kByBits.at(bits - 2)(reinterpret_cast<const std::uint8_t*>(packed), count, codes);
}

}  // namespace kbit
