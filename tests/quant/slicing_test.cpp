#include "quant/slicing.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "base/random.h"
#include "support/support.h"

namespace kbit::quant {
namespace {

QuantizedMatrix random_matrix_to_slice(const QuantScheme& scheme, std::int64_t cols) {
  Random random(1);
  QuantizedRows values;
  values.reshape(scheme, 40, cols);
  for (std::int64_t row = 0; row < values.rows(); ++row) {
    const QuantizedRow own = values[row];
    for (std::int64_t col = 0; col < cols; ++col)
      own.codes[col] = static_cast<std::uint8_t>(random.below(1 << scheme.bits));
    // The scales, the offsets and their steps lie together.
    std::generate(own.scales, values[row + 1].scales, [&] { return random.normal(); });
  }
  std::vector<std::int32_t> order(scheme.has_permutation ? cols : 0);
  std::iota(order.begin(), order.end(), 0);
  for (size_t i = 1; i < order.size(); ++i) std::swap(order[i], order[random.below(i + 1)]);
  return QuantizedMatrix(std::move(values), std::move(order));
}

std::vector<float> weights_of_source(const QuantizedSource& source) {
  std::vector<float> weights(source.rows() * source.cols());
  source.dequantize({0, source.rows()}, weights.data());
  return weights;
}

TEST(SlicedMatrix, HasExactlyTheValuesOfTheWhole) {
  constexpr std::int64_t kCols = 768;
  const std::vector<Range> runs{{3, 18}, {0, 2}, {30, 10}};
  for (const QuantScheme scheme :
       {QuantScheme{Codes::integer, 4, 32, true, true},
        QuantScheme{Codes::integer, 6, 16, false, true},
        QuantScheme{Codes::integer, 4, 128, true, false, true}, QuantScheme{Codes::integer, 3, 500},
        QuantScheme{Codes::nf4, 4, kCols}}) {
    const QuantizedMatrix whole = random_matrix_to_slice(scheme, kCols);
    const std::vector<float> all = weights_of_source(whole);
    for (const Range cols : {Range{0, kCols}, {256, 512}, {0, 384}, {500, 268}, {35, 70}}) {
      std::vector<float> expected;
      for (const Range& run : runs) {
        for (std::int64_t row = run.first; row < run.end(); ++row) {
          const auto first = all.begin() + row * kCols + cols.first;
          expected.insert(expected.end(), first, first + cols.count);
        }
      }
      const QuantScheme sliced = sliced_scheme(scheme, kCols, cols);
      for (const QuantScheme& own : {sliced, without_permutation(sliced)}) {
        EXPECT_EQ(weights_of_source(SlicedMatrix(whole, runs, cols, own)), expected)
            << scheme.group_size << " from " << cols.first;
      }
    }
  }
}

TEST(SlicedMatrix, KeepsTheSuperBlocksThatItDoesNotCut) {
  const QuantScheme scheme{Codes::integer, 4, 32, true, true};
  EXPECT_EQ(sliced_scheme(scheme, 768, {256, 512}), scheme);
  EXPECT_EQ(sliced_scheme(scheme, 768, {384, 384}), (QuantScheme{Codes::integer, 4, 32, true}));

  const QuantizedMatrix whole = random_matrix_to_slice(scheme, 768);
  QuantizedRows all;
  QuantizedRows part;
  whole.read({5, 1}, all);
  SlicedMatrix(whole, std::vector<Range>{{5, 1}}, {256, 512}, scheme).read({0, 1}, part);
  EXPECT_EQ(part[0].scale_steps[1], all[0].scale_steps[2]);
  EXPECT_EQ(part[0].offset_steps[0], all[0].offset_steps[1]);
}

TEST(SlicedMatrix, HasTheLargestGroupsThatNoCutFallsInside) {
  const auto group_size = [](int whole, std::int64_t all_cols, Range cols) {
    return sliced_scheme({Codes::integer, 4, whole}, all_cols, cols).group_size;
  };
  EXPECT_EQ(group_size(128, 768, {384, 384}), 128);
  EXPECT_EQ(group_size(128, 768, {192, 192}), 64);
  EXPECT_EQ(group_size(128, 576, {256, 320}), 128);
  EXPECT_EQ(group_size(576, 576, {320, 256}), 256);
}

}  // namespace
}  // namespace kbit::quant
