#include "backend/cpu/calibration/gptq.h"

#include <cmath>
#include <random>

#include "backend/cpu/isa.h"
#include "support/support.h"

namespace kbit::cpu {
namespace {

class GptqTest : public testing::Test {
 protected:
  /// More than two panels, and a ragged end.
  static constexpr std::int64_t kCols = 300;
  static constexpr std::int64_t kTokens = 2000;

  /// Neighbouring columns are much alike.
  GptqTest() {
    float value = 0;
    for (float& input : inputs_) input = value = 0.95F * value + normal_(random_);
  }

  Hessian moments() {
    Hessian sums(kCols);
    const Tensor x = backend_.upload(inputs_, kTokens);
    sums.add(backend_, x.slice(0, 77));
    sums.add(backend_, x.slice(77, kTokens - 77));
    return sums;
  }

  /// The squared error of the outputs, if `rounded` is rounded in place of `weights`.
  double output_error(const std::vector<float>& weights, const std::vector<float>& rounded) const {
    double squares = 0;
    for (size_t first = 0; first < weights.size(); first += kCols) {
      for (std::int64_t token = 0; token < kTokens; ++token) {
        double miss = 0;
        for (std::int64_t col = 0; col < kCols; ++col) {
          miss += (std::round(rounded[first + col]) - weights[first + col]) *
                  inputs_[token * kCols + col];
        }
        squares += miss * miss;
      }
    }
    return squares;
  }

  CpuBackend backend_{choose_isa().value, 2};
  std::mt19937 random_{7};
  std::normal_distribution<float> normal_;
  std::vector<float> inputs_ = std::vector<float>(kTokens * kCols);
};

TEST_F(GptqTest, TheHessianIsASumOverTheTokens) {
  const Hessian sums = moments();
  EXPECT_EQ(sums.tokens(), kTokens);
  for (std::int64_t i = 0; i < kCols; i += 13) {
    for (std::int64_t j = i; j < kCols; ++j) {
      double sum = 0;
      for (std::int64_t t = 0; t < kTokens; ++t)
        sum += inputs_[t * kCols + i] * inputs_[t * kCols + j];
      ASSERT_NEAR(sums.row(i)[j], sum, 1e-5 * sums.row(i)[i]) << i << ", " << j;
    }
  }
}

TEST_F(GptqTest, ABatchWithoutTokensAddsNothing) {
  Hessian sums(kCols);
  sums.add(backend_, backend_.temporary(DType::float32, 0, kCols));
  EXPECT_EQ(sums.tokens(), 0);
  EXPECT_EQ(sums.row(0)[0], 0);
}

TEST_F(GptqTest, OutputsMissByFarLessThanWithTheNearestValues) {
  std::vector<float> weights(9 * kCols);
  for (float& weight : weights) weight = 5 * normal_(random_);
  std::vector<float> nudged = weights;
  Gptq(backend_, moments())
      .compensate(nudged, [](std::int64_t, std::span<const float> values, float* rounded) {
        for (const float value : values) *rounded++ = std::round(value);
      });
  EXPECT_LT(output_error(weights, nudged), 0.35 * output_error(weights, weights));
}

TEST_F(GptqTest, ColumnsThatNeverSawAnInputKeepTheirWeights) {
  std::vector<float> weights(kCols, 0.3F);
  Gptq(backend_, Hessian(kCols))
      .compensate(weights,
                  [](std::int64_t, std::span<const float>, float* rounded) { *rounded = 0; });
  EXPECT_THAT(weights, testing::Each(0.3F));
}

TEST_F(GptqTest, InputsThatAreNotFiniteAreRefused) {
  inputs_[5] = INFINITY;
  EXPECT_THAT(test::error_of([&] { return Gptq(backend_, moments()); }),
              testing::HasSubstr("not finite"));
}

}  // namespace
}  // namespace kbit::cpu
