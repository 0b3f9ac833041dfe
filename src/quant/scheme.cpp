#include "quant/scheme.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "quant/code_book.h"

namespace kbit {
namespace {

using CodeValues = std::array<float, 256>;

constexpr CodeValues kIq4Values{-127, -104, -83, -65, -49, -35, -22, -10,
                                1,    13,   25,  38,  53,  69,  89,  113};
constexpr CodeValues kE2m1Values{0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                 -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

/// Row n is for the zero point 2^(n - 1), and row 0 for none.
constexpr auto kIntegerValues = [] {
  std::array<CodeValues, 9> all{};
  for (int bits = 0; bits < 9; ++bits) {
    const int zero_point = (1 << bits) / 2;
    for (int code = 0; code < 256; ++code) all[bits][code] = static_cast<float>(code - zero_point);
  }
  return all;
}();

CodeValues e4m3_values() {
  CodeValues values;
  for (int code = 0; code < 128; ++code) {
    const int exponent = code >> 3;
    const auto significand = static_cast<float>(code % 8 + (exponent > 0 ? 8 : 0));
    values[code] = code == 127 ? NAN : std::ldexp(significand, std::max(exponent, 1) - 10);
    values[code + 128] = -values[code];
  }
  return values;
}

CodeValues book_values(Storage storage) {
  CodeValues values{};
  std::ranges::copy(quant::code_book(storage).values, values.begin());
  return values;
}

}  // namespace

const std::array<float, 256>& code_values(const QuantScheme& scheme) {
  static const CodeValues kNf4Values = book_values(Storage::nf4);
  static const CodeValues kFp4Values = book_values(Storage::fp4);
  static const CodeValues kE4m3Values = e4m3_values();
  switch (scheme.codes) {
    case Codes::nf4:
      return kNf4Values;
    case Codes::fp4:
      return kFp4Values;
    case Codes::iq4:
      return kIq4Values;
    case Codes::e2m1:
      return kE2m1Values;
    case Codes::e4m3:
      return kE4m3Values;
    default:
      KBIT_CHECK(scheme.codes == Codes::integer);
      return kIntegerValues.at(scheme.has_offset ? 0 : scheme.bits);
  }
}

}  // namespace kbit
