#include "train/optim/lr_schedule.h"

#include <array>
#include <vector>

#include "support/support.h"

namespace kbit::train {
namespace {

TEST(LrSchedule, GivesTheLearningRatesOfTransformers) {
  constexpr std::array<int, 6> kSteps{0, 2, 3, 5, 8, 11};
  struct Case {
    const char* name;
    const char* kwargs;
    double warmup;
    std::array<double, 6> rates;
  };
  // The values are from `get_scheduler` of transformers 5, for 12 steps at a learning rate of 0.5.
  const std::vector<Case> cases{
      {"linear", "", 3, {0, 0.3333333, 0.5, 0.3888889, 0.2222222, 0.05555556}},
      {"linear", "", 0, {0.5, 0.4166667, 0.375, 0.2916667, 0.1666667, 0.04166667}},
      {"cosine", "", 3, {0, 0.3333333, 0.5, 0.4415111, 0.206588, 0.01507684}},
      {"cosine", R"({"num_cycles": 1.5})", 3, {0, 0.3333333, 0.5, 0.125, 0.375, 0.125}},
      {"cosine_with_restarts",
       R"({"num_cycles": 2})",
       3,
       {0, 0.3333333, 0.5, 0.293412, 0.4849232, 0.05848889}},
      {"cosine_with_min_lr",
       R"({"min_lr": 0.1})",
       3,
       {0, 0.3333333, 0.5, 0.4532089, 0.2652704, 0.1120615}},
      {"cosine_with_min_lr",
       R"({"min_lr_rate": 0.3})",
       0,
       {0.5, 0.4765544, 0.4487437, 0.3702933, 0.2375, 0.155963}},
      {"cosine_warmup_with_min_lr",
       R"({"min_lr_rate": 0.1})",
       3,
       {0.1666667, 0.5, 0.4864308, 0.3875, 0.1625, 0.05}},
      {"cosine_warmup_with_min_lr",
       R"({"min_lr": 0.1, "warmup_lr_rate": 0.2})",
       3,
       {0.1, 0.5, 0.4879385, 0.4, 0.2, 0.1}},
      {"polynomial", "", 3, {0, 0.3333333, 0.5, 0.3888889, 0.2222223, 0.05555564}},
      {"polynomial",
       R"({"lr_end": 0.1, "power": 2})",
       3,
       {0, 0.3333333, 0.5, 0.3419753, 0.1790123, 0.1049383}},
      {"inverse_sqrt", "", 3, {0, 0.3333333, 0.5, 0.3872983, 0.3061862, 0.2611165}},
      {"inverse_sqrt", "", 0, {0.5, 0.49995, 0.499925, 0.499875, 0.4998001, 0.4997252}},
      {"inverse_sqrt",
       R"({"timescale": 5})",
       3,
       {0, 0.3333333, 0.5, 0.4225771, 0.3535534, 0.3100868}},
      {"constant", "", 3, {0.5, 0.5, 0.5, 0.5, 0.5, 0.5}},
      {"constant_with_warmup", "", 3, {0, 0.3333333, 0.5, 0.5, 0.5, 0.5}},
      {"warmup_stable_decay",
       R"({"num_decay_steps": 5})",
       3,
       {0, 0.3333333, 0.5, 0.5, 0.4522542, 0.04774575}},
      {"warmup_stable_decay",
       R"({"num_decay_steps": 5, "decay_type": "1-sqrt", "warmup_type": "cosine"})",
       3,
       {0, 0.375, 0.5, 0.5, 0.2763932, 0.0527864}},
      {"warmup_stable_decay",
       R"({"num_decay_steps": 4, "num_stable_steps": 1, "decay_type": "linear",
           "warmup_type": "1-sqrt", "min_lr_ratio": 0.1})",
       3,
       {0.05, 0.2401924, 0.5, 0.3875, 0.05, 0.05}},
  };
  for (const auto& [name, kwargs, warmup, rates] : cases) {
    const LrSchedule schedule({0.5, name, kwargs, warmup}, 12);
    for (size_t i = 0; i < kSteps.size(); ++i) {
      EXPECT_NEAR(schedule.rate(kSteps[i]), rates[i], 1e-7) << name << kwargs << " " << kSteps[i];
    }
  }
}

TEST(LrSchedule, RoundsAWarmUpFractionUp) {
  EXPECT_EQ(LrSchedule({.warmup_steps = 0.1}, 21).warmup_steps(), 3);
  EXPECT_EQ(LrSchedule({.warmup_ratio = 0.1}, 21).warmup_steps(), 3);
  EXPECT_EQ(LrSchedule({.warmup_steps = 1, .warmup_ratio = 0.5}, 21).warmup_steps(), 1);
}

TEST(LrSchedule, RefusesWhatItWouldIgnore) {
  const std::vector<std::pair<LrScheduleOptions, const char*>> cases{
      {{1, "cosin"}, "did you mean cosine?"},
      {{1, "reduce_lr_on_plateau"}, "use one of linear"},
      {{1, "linear", R"({"power": 2})"}, "'power', which the schedule linear lacks"},
      {{1, "cosine", R"({"cycles": 2})"}, "use only num_cycles"},
      {{1, "cosine", R"({"num_cycles": "2"})"}, R"(num_cycles of --lr-scheduler-kwargs is "2")"},
      {{1, "cosine", "[]"}, "not an object"},
      {{1, "cosine_with_min_lr"}, "exactly one of"},
      {{1e-8, "polynomial"}, "lower lr_end"},
      {{1, "warmup_stable_decay"}, "needs num_decay_steps"},
      {{.learning_rate = -1}, "--learning-rate is -1"},
      {{.warmup_steps = -1}, "--warmup-steps is -1"}};
  for (const auto& item : cases) {
    EXPECT_THAT(test::error_of([&] { return LrSchedule(item.first, 10); }),
                testing::HasSubstr(item.second));
  }
}

}  // namespace
}  // namespace kbit::train
