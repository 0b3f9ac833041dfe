#include "train/eval/statistics.h"

#include <cmath>
#include <initializer_list>
#include <vector>

#include "base/random.h"
#include "support/support.h"

namespace kbit::train {
namespace {

std::vector<RowSum> single_values(std::initializer_list<double> values) {
  std::vector<RowSum> rows;
  for (const double value : values) rows.push_back({value, 1});
  return rows;
}

std::vector<RowSum> successes(size_t right, size_t all) {
  std::vector<RowSum> rows(right, {1, 1});
  rows.resize(all, {0, 1});
  return rows;
}

TEST(Statistics, GivesTheTabulatedQuantilesOfStudentsT) {
  EXPECT_NEAR(t_quantile(1), 12.706204736, 1e-8);
  EXPECT_NEAR(t_quantile(2), 4.302652730, 1e-8);
  EXPECT_NEAR(t_quantile(3), 3.182446305, 1e-8);
  EXPECT_NEAR(t_quantile(10), 2.228138852, 1e-8);
  EXPECT_NEAR(t_quantile(101), 1.983731003, 1e-8);
  EXPECT_NEAR(t_quantile(100'000), 1.96, 1e-4);
}

// These are examples of Newcombe's "Two-sided confidence intervals for the single proportion".
TEST(Statistics, GivesWilsonsIntervalForAProportion) {
  const Estimate some = estimate_mean(successes(81, 263));
  EXPECT_NEAR(some.low, 0.2553, 5e-5);
  EXPECT_NEAR(some.high, 0.3662, 5e-5);
  const Estimate none = estimate_mean(successes(0, 20));
  EXPECT_EQ(none.low, 0);
  EXPECT_NEAR(none.high, 0.1611, 5e-5);
}

// The data is Student's on sleep, and the intervals are those of R's t.test.
TEST(Statistics, GivesStudentsIntervalsForOtherValues) {
  const auto first = single_values({0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0, 2});
  const auto second = single_values({1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4});
  EXPECT_NEAR(estimate_mean(second).low, 0.8976775, 1e-6);
  EXPECT_NEAR(estimate_mean(second).high, 3.7623225, 1e-6);
  const Difference gain = estimate_difference(second, first, false).value();
  EXPECT_NEAR(gain.low, 0.7001142, 1e-6);
  EXPECT_NEAR(gain.high, 2.4598858, 1e-6);
  EXPECT_EQ(gain.verdict, "better");
  EXPECT_EQ(estimate_difference(second, first, true).value().verdict, "worse");
  EXPECT_EQ(estimate_difference(first, first, true).value().verdict, "same");
}

// This is the example of Fagerland, Lydersen and Laake (2014), with the cells 1, 1, 7 and 12.
TEST(Statistics, GivesBonettAndPricesIntervalForPairedProportions) {
  std::vector<RowSum> after = successes(9, 21);
  after[1].sum = 0;
  const Difference change = estimate_difference(successes(2, 21), after, false).value();
  EXPECT_NEAR(change.value, -0.286, 5e-4);
  EXPECT_NEAR(change.low, -0.508, 5e-4);
  EXPECT_NEAR(change.high, -0.013, 5e-4);
}

TEST(Statistics, GivesNoVerdictOnAFewRows) {
  EXPECT_EQ(estimate_difference(successes(5, 5), successes(0, 5), false).value().verdict,
            "unclear");
  EXPECT_EQ(estimate_difference(successes(6, 6), successes(0, 6), false).value().verdict, "better");
  EXPECT_TRUE(std::isinf(estimate_mean(single_values({0.5})).high));
  EXPECT_FALSE(estimate_difference(std::vector<RowSum>(1), single_values({1}), false));
}

TEST(Statistics, CoversTheTruthWhenARowsTokensAreCorrelated) {
  constexpr int kTrials = 1000;
  Random random(1);
  int covered = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::vector<RowSum> rows(80);
    for (RowSum& row : rows) {
      row.count = 1 + static_cast<double>(random.below(30));
      row.sum = row.count * static_cast<double>(random.below(5));
    }
    const Estimate mean = estimate_mean(rows);
    covered += mean.low < 2 && 2 < mean.high ? 1 : 0;
  }
  EXPECT_NEAR(covered, 0.95 * kTrials, 0.02 * kTrials);
}

}  // namespace
}  // namespace kbit::train
