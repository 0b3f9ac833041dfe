#include <cmath>
#include <random>

#include "backend/cpu/isa.h"
#include "backend/devices.h"
#include "support/support.h"

namespace kbit {
namespace {

constexpr std::int64_t kHeadRows = 333;
constexpr std::int64_t kHeadCols = 192;

/// Checks that the greedy choice is the one that the whole head gives, on each instruction set.
void expect_choice_of_whole_head(const std::vector<float>& weights, const std::vector<float>& x,
                                 float softcap = 0) {
  for (const std::string& name : cpu::available_isas()) {
    const test::ScopedVariable isa("KBIT_ISA", name);
    const auto backend = open_device("cpu", 2);
    MemorySource source(
        {reinterpret_cast<const std::byte*>(weights.data()), DType::float32, kHeadRows, kHeadCols});
    const LmHead head{
        {backend->pack(
            {.rows = kHeadRows, .cols = kHeadCols, .compute = Compute::fast, .may_quantize = true},
            source)},
        softcap};
    ASSERT_GT(backend->pruned_bytes(head, 1), 0);
    const Tensor all = backend->upload(x, std::ssize(x) / kHeadCols);
    for (std::int64_t first = 0, count = 1; first + count <= all.rows(); first += count) {
      count = std::min(1 + first % 5, all.rows() - first);
      const Tensor hidden = all.slice(first, count);
      const std::vector<SampleRequest> draws(count);
      EXPECT_EQ(backend->download<TokenId>(backend->select_tokens(hidden, head, draws)),
                backend->download<TokenId>(backend->sample(backend->logits(hidden, head), draws)))
          << name << ", token " << first;
    }
  }
}

std::vector<float> normal_rows(std::int64_t rows, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(rows * kHeadCols);
  for (float& value : values) value = normal(random);
  return values;
}

TEST(PrunedArgmax, FindsTheBestOfRowsThatDifferOnlyInTheirLastBits) {
  std::vector<float> weights = normal_rows(kHeadRows, 1);
  for (size_t i = kHeadCols; i < weights.size(); ++i)
    weights[i] = weights[i % kHeadCols] + weights[i] / 50;
  std::vector<float> x = normal_rows(40, 2);
  for (size_t i = 0; i < x.size(); i += 3 * kHeadCols + 7) x[i] *= 500;
  expect_choice_of_whole_head(weights, x);
}

TEST(PrunedArgmax, AllowsForErrorsThatAllPointAlongTheToken) {
  // Each row is one code throughout, but for the weights that set its scales.
  std::vector<float> weights(kHeadRows * kHeadCols);
  std::vector<float> x(2 * kHeadCols);
  for (std::int64_t i = 0; i < std::ssize(weights); ++i) {
    const std::int64_t row = i / kHeadCols;
    const float scale = 1 + static_cast<float>(row * 37 % 101) / 2000;
    weights[i] = scale * static_cast<float>(i % 64 == 0 ? 127 : 20 + row % 4);
  }
  for (std::int64_t i = 0; i < kHeadCols; ++i) {
    x[i] = i % 64 == 0 ? 0 : 1;
    x[kHeadCols + i] = -x[i];
  }
  expect_choice_of_whole_head(weights, x);
}

TEST(PrunedArgmax, FindsTheTiesThatASoftcapMakes) {
  // The logits range from far below the cap, to where many of them round to it.
  std::vector<float> x = normal_rows(24, 6);
  for (size_t i = 0; i < x.size(); ++i)
    x[i] *= std::ldexp(0.01F, static_cast<int>(i / kHeadCols / 2));
  expect_choice_of_whole_head(normal_rows(kHeadRows, 5), x, 30);
}

TEST(PrunedArgmax, BreaksTiesAndMeetsInfinityAsTheWholeHeadDoes) {
  std::vector<float> weights = normal_rows(kHeadRows, 3);
  for (size_t i = 100 * kHeadCols; i < weights.size(); ++i)
    weights[i] = weights[i - 100 * kHeadCols];
  std::vector<float> x = normal_rows(12, 4);
  std::fill_n(x.begin(), kHeadCols, 0);
  x[4 * kHeadCols] = NAN;
  x[9 * kHeadCols] = INFINITY;
  expect_choice_of_whole_head(weights, x);
}

}  // namespace
}  // namespace kbit
