#include "train/data/batches.h"

#include <numeric>
#include <set>

#include "runtime/example.h"
#include "support/support.h"

namespace kbit::train {
namespace {

using Batches = std::vector<BatchIndices>;
using Counts = std::vector<std::int64_t>;

Counts examples_of_epoch(const BatchPlan& plan, std::int64_t epoch) {
  Counts all;
  for (std::int64_t i = 0; i < plan.steps_per_epoch(); ++i) {
    for (const BatchIndices& batch : plan.step(epoch * plan.steps_per_epoch() + i)) {
      all.insert(all.end(), batch.begin(), batch.end());
    }
  }
  return all;
}

TEST(BatchPlan, CountsStepsAsTrainerDoes) {
  BatchOptions options{.per_device_train_batch_size = 2,
                       .gradient_accumulation_steps = 2,
                       .num_train_epochs = 1.5,
                       .shuffle = false};
  const BatchPlan plan({1, 2, 3, 4, 5, 6, 7, 8, 9}, options);
  EXPECT_EQ(plan.steps_per_epoch(), 3);
  EXPECT_EQ(plan.steps(), 5);
  EXPECT_EQ(plan.step(1), (Batches{{4, 5}, {6, 7}}));
  EXPECT_EQ(plan.step(2), Batches{BatchIndices{8}});
  EXPECT_EQ(plan.step(3), (Batches{{0, 1}, {2, 3}}));
  EXPECT_DOUBLE_EQ(plan.epoch_after(2), 0.8);
  EXPECT_DOUBLE_EQ(plan.epoch_after(3), 1);
  EXPECT_DOUBLE_EQ(plan.epoch_after(4), 1.4);
  EXPECT_EQ(plan.largest_tokens(), 15);
  EXPECT_EQ(plan.largest_rows(), 2);

  options.max_steps = 40;
  EXPECT_EQ(BatchPlan({3}, options).steps(), 40);
}

TEST(BatchPlan, ShufflesEachEpochFromTheSeedAlone) {
  Counts lengths(41);
  std::iota(lengths.begin(), lengths.end(), 1);
  for (const bool packing : {false, true}) {
    BatchOptions options{.per_device_train_batch_size = 2,
                         .gradient_accumulation_steps = 3,
                         .num_train_epochs = 30,
                         .packing = packing,
                         .max_length = 41};
    const BatchPlan plan(lengths, options);
    const Counts first = examples_of_epoch(plan, 0);
    const Counts second = examples_of_epoch(plan, 1);
    EXPECT_NE(first, second);
    EXPECT_EQ(examples_of_epoch(BatchPlan(lengths, options), 1), second);
    EXPECT_EQ(std::set(second.begin(), second.end()).size(), 41U);
    EXPECT_EQ(second.size(), 41U);

    EXPECT_LE(plan.largest_tokens(), 82);
    for (std::int64_t step = 0; step < plan.steps(); ++step) {
      for (const BatchIndices& batch : plan.step(step)) {
        EXPECT_LE(std::ssize(batch), plan.largest_rows());
        EXPECT_LE(std::reduce(batch.begin(), batch.end(), std::ssize(batch)),
                  plan.largest_tokens());
      }
    }
    options.seed = 43;
    EXPECT_NE(examples_of_epoch(BatchPlan(lengths, options), 0), first);
  }
}

TEST(BatchPlan, PacksWholeExamples) {
  const BatchPlan plan({2, 3, 5, 4, 4, 3}, {.per_device_train_batch_size = 2,
                                            .gradient_accumulation_steps = 4,
                                            .shuffle = false,
                                            .packing = true,
                                            .max_length = 5});
  EXPECT_EQ(plan.step(0), (Batches{{0, 1, 2}, {3, 4}, {5}}));
  EXPECT_EQ(plan.largest_tokens(), 10);
  EXPECT_EQ(plan.largest_rows(), 3);
}

TEST(BatchPlan, GroupsRowsInOrder) {
  const Counts rows{3, 0, 1, 2};
  const Counts lengths{2, 9, 1, 4};
  const auto length_of = [&](std::int64_t row) { return lengths[row]; };
  EXPECT_EQ(group_in_order<std::int64_t>(rows, length_of, 6, 4), (Batches{{3, 0}, {1}, {2}}));
  EXPECT_EQ(group_in_order<std::int64_t>(rows, length_of, 99, 3), (Batches{{3, 0, 1}, {2}}));
}

TEST(BatchPlan, RefusesOptionsOutOfRange) {
  const auto refusal = [](const BatchOptions& options) {
    return test::error_of([&] { return BatchPlan({1}, options); });
  };
  EXPECT_THAT(refusal({.per_device_train_batch_size = 0}), testing::HasSubstr("batch-size is 0"));
  EXPECT_THAT(refusal({.gradient_accumulation_steps = -1}), testing::HasSubstr("steps is -1"));
  EXPECT_THAT(refusal({.num_train_epochs = 0}), testing::HasSubstr("gives 0 steps"));
}

}  // namespace
}  // namespace kbit::train
