#include "quant/four_bit.h"

#include <cmath>

#include "quant/double_quant.h"
#include "quant/dynamic_map.h"
#include "support/support.h"

namespace kbit::quant {
namespace {

using testing::ElementsAre;

FourBitMatrix encode(const std::vector<float>& weights, std::int64_t rows) {
  FourBitMatrix matrix;
  matrix.reshape(rows, std::ssize(weights) / rows);
  quantize_blocks(weights, code_book(matrix.storage), matrix.block_size, matrix.codes.data(),
                  matrix.scales.data());
  return matrix;
}

template <class Values>
std::int64_t checksum(const Values& values) {
  std::int64_t sum = 0;
  for (const std::byte byte : std::as_bytes(std::span(values))) {
    sum = (sum * 257 + static_cast<int>(byte)) % 1'000'000'007;
  }
  return sum;
}

TEST(FourBit, PacksTheFirstCodeHighAndPadsWithZero) {
  const FourBitMatrix matrix = encode({0.5, -2, 0, 1, -0.25}, 1);
  EXPECT_THAT(matrix.codes, ElementsAre(0xA0, 0x7C, 0x67));
  EXPECT_THAT(matrix.scales, ElementsAre(2));
}

TEST(FourBit, ZerosStayZerosAndNanIsNotHidden) {
  std::vector<float> weights(130);
  weights[70] = NAN;
  const FourBitMatrix matrix = encode(weights, 1);
  EXPECT_EQ(matrix.codes[0], 0x77);
  EXPECT_THAT(matrix.scales, ElementsAre(0, testing::IsNan(), 1e-38F));
}

// The expected values in the next two tests are from bitsandbytes 0.50.2 on a CPU.

TEST(FourBit, TheDynamicMapEqualsBitsandbytes) {
  EXPECT_EQ(checksum(DynamicMap::signed_map().values()), 750131268);
  EXPECT_EQ(DynamicMap::signed_map().encode(0), 131);
}

TEST(FourBit, CodesScalesAndNestingEqualBitsandbytes) {
  struct Case {
    std::int64_t rows, cols, codes, scales, nested_codes;
    float offset;
    std::int64_t decoded;
  };
  const std::vector<Case> cases{
      {3, 5, 505474294, 4258552, 0, 0x1.f480000000000p-3F, 618410470},
      {7, 67, 168341642, 708102966, 941608304, 0x1.47a2000000000p+0F, 320809873},
      {65, 130, 104972120, 792599530, 609302206, 0x1.6d2e320000000p+0F, 996104683},
      {160, 256, 719879898, 214268876, 717076674, 0x1.6f2cb40000000p+0F, 608073882},
  };
  for (const Case& expected : cases) {
    SCOPED_TRACE(expected.rows);
    std::vector<float> weights;
    for (std::int64_t i = 0; i < expected.rows * expected.cols; ++i) {
      const std::int64_t units = ((i * i * 31 + i * 7) % 2003 - 1001) * (1 + i / 64 * 37 % 11);
      weights.push_back(static_cast<float>(units) / 4096);
    }
    FourBitMatrix matrix = encode(weights, expected.rows);
    EXPECT_EQ(checksum(matrix.codes), expected.codes);
    EXPECT_EQ(checksum(matrix.scales), expected.scales);

    const NestedScales nested = double_quantize(matrix.scales);
    EXPECT_EQ(nested.offset, expected.offset);
    EXPECT_EQ(checksum(nested.codes), expected.nested_codes);
    dequantize_scales(nested, matrix.scales);
    dequantize(matrix, 0, weights);
    EXPECT_EQ(checksum(weights), expected.decoded);
  }
}

}  // namespace
}  // namespace kbit::quant
