#include "base/dtype.h"

#include <bit>
#include <cmath>

#include "support/support.h"

namespace kbit {
namespace {

TEST(DTypes, Float16HasItsDefinedValues) {
  EXPECT_EQ(to_float(Float16{0x3C00}), 1);
  EXPECT_EQ(to_float(Float16{0xC100}), -2.5);
  EXPECT_EQ(to_float(Float16{0x0001}), 0x1p-24F);
  EXPECT_EQ(to_float(Float16{0x7BFF}), 65504);
  EXPECT_EQ(to_float(Float16{0xFC00}), -HUGE_VALF);
  EXPECT_TRUE(std::isnan(to_float(to_float16(NAN))));
  EXPECT_EQ(to_float16(65519).bits, 0x7BFF);
  EXPECT_EQ(to_float16(65520).bits, 0x7C00);
  EXPECT_EQ(to_float16(1e30F).bits, 0x7C00);
}

TEST(DTypes, EveryFloat16RoundTripsAndTiesGoToEven) {
  for (std::uint16_t bits = 0; bits < 0x7BFF; ++bits) {
    const auto next = static_cast<std::uint16_t>(bits + 1);
    const float value = to_float(Float16{bits});
    const float tie = (value + to_float(Float16{next})) / 2;
    ASSERT_EQ(to_float16(-value).bits, bits | 0x8000);
    ASSERT_EQ(to_float16(tie).bits, bits % 2 == 0 ? bits : next);
    ASSERT_EQ(to_float16(std::nextafter(tie, 0.0F)).bits, bits);
    ASSERT_EQ(to_float16(std::nextafter(tie, HUGE_VALF)).bits, next);
  }
}

TEST(DTypes, BFloat16RoundsToEvenAndKeepsNan) {
  EXPECT_EQ(to_bfloat16(std::bit_cast<float>(0x3F808000)).bits, 0x3F80);
  EXPECT_EQ(to_bfloat16(std::bit_cast<float>(0x3F818000)).bits, 0x3F82);
  EXPECT_EQ(to_bfloat16(std::bit_cast<float>(0x3F808001)).bits, 0x3F81);
  EXPECT_TRUE(std::isnan(to_float(to_bfloat16(std::bit_cast<float>(0x7F800001)))));
}

TEST(DTypes, ConvertTakesUnalignedBytes) {
  const std::uint8_t bytes[] = {0, 0x80, 0x3F, 0x20, 0xC0};
  Float16 halves[2];
  convert(bytes + 1, DType::bfloat16, halves, DType::float16, 2);
  EXPECT_EQ(halves[0].bits, 0x3C00);
  EXPECT_EQ(halves[1].bits, 0xC100);
}

TEST(DTypes, NamesFollowTheEnum) {
  EXPECT_EQ(name_of(DType::float64), "float64");
  EXPECT_EQ(dtype_named("bfloat16"), DType::bfloat16);
  EXPECT_EQ(size_of(DType::int16), 2);
  EXPECT_EQ(dtype_named("bf16"), std::nullopt);
}

}  // namespace
}  // namespace kbit
