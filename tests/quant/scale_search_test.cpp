#include "quant/scale_search.h"

#include <cmath>
#include <random>

#include "quant/four_bit.h"
#include "support/support.h"

namespace kbit::quant {
namespace {

std::vector<float> dequantized_after(const std::vector<float>& weights, Storage storage,
                                     int block_size, const std::vector<float>& importance) {
  FourBitMatrix matrix;
  matrix.storage = storage;
  matrix.block_size = block_size;
  matrix.reshape(1, std::ssize(weights));
  const CodeBook& book = code_book(storage);
  if (importance.empty()) {
    quantize_blocks(weights, book, block_size, matrix.codes.data(), matrix.scales.data());
  } else {
    search_scales(weights, {importance}, storage, block_size, matrix.scales.data());
    choose_codes(weights, book, block_size, matrix.scales.data(), matrix.codes.data());
  }
  std::vector<float> dequantized(weights.size());
  dequantize(matrix, 0, dequantized);
  return dequantized;
}

TEST(Search, LeavesLessWeightedErrorThanAbsmax) {
  std::mt19937 random(5);
  std::normal_distribution<float> normal;
  std::vector<float> weights(67 * 301);
  for (float& weight : weights) weight = normal(random);
  std::vector<float> importance(67, 1);
  importance[3] = importance[40] = 100;

  for (const Storage storage : {Storage::nf4, Storage::fp4}) {
    for (const int block_size : {32, 64, 4096}) {
      const auto error_with = [&](const std::vector<float>& given) {
        const std::vector<float> dequantized =
            dequantized_after(weights, storage, block_size, given);
        double sum = 0;
        for (size_t i = 0; i < weights.size(); ++i)
          sum += importance[i % importance.size()] * std::pow(dequantized[i] - weights[i], 2);
        return sum;
      };
      EXPECT_LT(error_with(importance), (block_size > 64 ? 1 : 0.6) * error_with({})) << block_size;
    }
  }
}

TEST(Search, ANegativeScaleMirrorsTheBook) {
  std::vector<float> weights(64);
  for (size_t i = 0; i < weights.size(); ++i)
    weights[i] = -2 * code_book(Storage::nf4).values[i % 16];
  EXPECT_THAT(dequantized_after(weights, Storage::nf4, 64, {1}),
              testing::Pointwise(testing::FloatNear(1e-6F), weights));
}

TEST(Search, ZerosStayZerosAndNanIsNotHidden) {
  std::vector<float> weights(131);
  weights[70] = INFINITY;
  weights[130] = 3e38F;
  const std::vector<float> dequantized = dequantized_after(weights, Storage::nf4, 64, {1});
  EXPECT_THAT(std::span(dequantized).first(64), testing::Each(0));
  EXPECT_TRUE(std::isnan(dequantized[70]));
  EXPECT_NEAR(dequantized[130] / 3e38, 1, 1e-6);
}

}  // namespace
}  // namespace kbit::quant
