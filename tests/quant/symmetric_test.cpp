#include "quant/symmetric.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "quant/dither.h"
#include "quant/scale_search.h"
#include "support/support.h"

namespace kbit::quant {
namespace {

class SymmetricFormat : public testing::TestWithParam<Storage> {
 protected:
  /// FP8's groups are rows, whose width need not be a multiple of anything.
  static int group_size() { return GetParam() == Storage::fp8 ? 4203 : 128; }

  static std::span<const float> grid_values() {
    const QuantScheme scheme = scheme_of(GetParam(), group_size(), group_size());
    return std::span(code_values(scheme)).first(1 << scheme.bits);
  }

  static std::vector<float> normal_weights() {
    std::mt19937 random(3);
    std::normal_distribution<float> normal(0, 0.02F);
    std::vector<float> weights(8 * group_size());
    for (float& weight : weights) weight = normal(random);
    return weights;
  }

  static std::vector<float> absmax_of(const std::vector<float>& weights, DType dtype) {
    std::vector<float> scales(weights.size() / group_size());
    absmax_scales(weights, GetParam(), group_size(), scales.data());
    round_scales(scales, dtype);
    return scales;
  }

  static std::vector<float> rounded(std::vector<float> weights, const std::vector<float>& scales,
                                    const Dither& dither = {}) {
    std::vector<std::uint8_t> codes(weights.size());
    choose_symmetric_codes(weights, GetParam(), group_size(), scales.data(), codes.data(),
                           dither.offsets(0, weights.size()));
    const std::span<const float> values = grid_values();
    for (size_t i = 0; i < weights.size(); ++i)
      weights[i] = values[codes[i]] * scales[i / group_size()];
    return weights;
  }
};

TEST_P(SymmetricFormat, CodesAreTheNearest) {
  std::vector<float> weights = normal_weights();
  for (size_t i = 0; i < 64; ++i) weights[i] = std::ldexp(weights[i], -static_cast<int>(i) / 3);
  std::vector<float> scales = absmax_of(weights, DType::bfloat16);
  // This clips the largest weights of the second group.
  scales[1] /= 2;
  const std::vector<float> result = rounded(weights, scales);
  const std::span<const float> values = grid_values();
  for (int i = 0; i < 2 * group_size(); ++i) {
    float least = INFINITY;
    for (const float value : values)
      least = std::min(least, std::fabs(value * scales[i / group_size()] - weights[i]));
    ASSERT_LE(std::fabs(result[i] - weights[i]), least + 1e-6 * std::fabs(weights[i])) << i;
  }
}

TEST_P(SymmetricFormat, DequantizedWeightsStayEvenUnderDither) {
  const std::vector<float> scales = absmax_of(normal_weights(), DType::float16);
  const std::vector<float> once = rounded(normal_weights(), scales);
  EXPECT_EQ(absmax_of(once, DType::float16), scales);
  EXPECT_EQ(rounded(once, scales, {1, 7}), once);
}

TEST_P(SymmetricFormat, DitherIsUnbiased) {
  for (const float value : {0.0003F, -0.97F, 1.01F, 5.3F}) {
    const std::vector<float> result =
        rounded(std::vector(400 * group_size(), value), std::vector(400, 1.0F), {1, 7});
    const auto [low, high] = std::ranges::minmax(result);
    const double mean = std::accumulate(result.begin(), result.end(), 0.0) / result.size();
    EXPECT_NEAR(mean, value, 0.01 * (high - low));
  }
}

TEST_P(SymmetricFormat, SearchLowersTheErrorAndFittingFindsItsScales) {
  const std::vector<float> weights = normal_weights();
  const auto error_under = [&](const std::vector<float>& scales) {
    const std::vector<float> result = rounded(weights, scales);
    double sum = 0;
    for (size_t i = 0; i < weights.size(); ++i) sum += std::pow(result[i] - weights[i], 2);
    return sum;
  };
  const float one = 1;
  std::vector<float> searched(8);
  search_scales(weights, {.of_columns = {&one, 1}}, GetParam(), group_size(), searched.data());
  EXPECT_THAT(searched, testing::Each(testing::Gt(0)));
  EXPECT_LT(error_under(searched), 0.98 * error_under(absmax_of(weights, DType::float32)));

  std::vector<float> fitted(8);
  fit_scales(rounded(weights, searched), GetParam(), group_size(), fitted.data());
  for (size_t i = 0; i < fitted.size(); ++i) EXPECT_NEAR(fitted[i] / searched[i], 1, 1e-4);
}

TEST_P(SymmetricFormat, ZerosGetAPositiveScaleAndNanIsNotHidden) {
  std::vector<float> weights(3 * group_size());
  weights[group_size() + 5] = NAN;
  weights.back() = -INFINITY;
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
    const std::vector<float> scales = absmax_of(weights, dtype);
    EXPECT_THAT(scales, testing::ElementsAre(testing::Gt(0), testing::IsNan(), testing::IsNan()));
    const std::vector<float> result = rounded(weights, scales);
    EXPECT_THAT(std::span(result).first(group_size()), testing::Each(0));
  }
}

TEST(SymmetricDither, AnUpdateThatRoundingWouldAmplifyGetsFullDither) {
  std::mt19937 random(3);
  std::normal_distribution<float> update(0, 0.02F);
  // A quarter of the weights lie near a threshold, and the others are spread evenly.
  SampleRun run{0, std::vector<float>(1 << 15)};
  for (size_t i = 0; i < run.weights.size(); ++i)
    run.weights[i] = (i % 4 == 0 ? 2.5F : static_cast<float>(i % 997) / 997) + update(random);
  const RoundTrip round_trip = [](std::int64_t first, std::span<float> values,
                                  const Dither& tried) {
    round_to_codes(values, Storage::w4a16, std::vector(values.size(), 1.0F).data(), values.data(),
                   tried.offsets(first, values.size()));
  };
  EXPECT_EQ(choose_unbiased_dither({&run, 1}, round_trip).amplitude, 1);
  for (size_t i = 0; i < run.weights.size(); i += 4) run.weights[i] = 100 * update(random);
  EXPECT_EQ(choose_unbiased_dither({&run, 1}, round_trip).amplitude, 0);
}

INSTANTIATE_TEST_SUITE_P(Quant, SymmetricFormat, testing::Values(Storage::w4a16, Storage::fp8));

}  // namespace
}  // namespace kbit::quant
