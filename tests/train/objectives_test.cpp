// The objectives on plain floats. The expected values were recorded from the `_compute_loss` of TRL
// 1.20's trainers, given the same log-probabilities.
#include <memory>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "train/method.h"

namespace kbit::train {
namespace {

struct GroupLoss {
  double loss;
  std::vector<OutputGradient> gradient;
};

GroupLoss loss_under(TrainOptions options, const Group& group) {
  const GroupOutputs all{{{-1.0F, -0.5F}}, {{-2.0F, -0.25F, -1.5F}}};
  options.beta = 0.3;
  const TrainOptions complete = with_method_defaults(options, 64);
  const std::unique_ptr<Method> method = method_info(complete.method).make(complete);
  std::vector<OutputGradient> gradient{OutputGradient(2), OutputGradient(3)};
  gradient.resize(group.size());
  const double loss = method->objective()->loss(group, {all.data(), group.size()}, gradient);
  return {loss, gradient};
}

TEST(Objectives, EachLossOfDpoIsTrls) {
  struct Recorded {
    std::string type;
    double loss;
    double d_chosen;
    double d_rejected;
  };
  const Group pair{{.weight = 0.5F, .reference = {-2, -0.25F}}, {.reference = {-1, -1, -0.5F}}};
  for (const Recorded& trl :
       std::vector<Recorded>{{"sigmoid", 0.4374880, -0.1063031, 0.1063031},
                             {"sigmoid_norm", 0.5814315, -0.0661354, 0.0440903},
                             {"ipo", 0.7656250, -0.8750000, 0.5833333},
                             {"hinge", 0.4000000, -0.3000000, 0.3000000},
                             {"robust", 0.2374880, -0.2063031, 0.2063031},
                             {"apo_zero", 0.8513195, -0.0740587, 0.0724239},
                             {"apo_down", 0.9103576, 0.0054235, 0.0686353},
                             {"bco_pair", 1.1100853, -0.1331958, 0.1222000},
                             {"sft", 0.7500000, -0.5000000, 0.0000000}}) {
    SCOPED_TRACE(trl.type);
    TrainOptions options;
    options.method = "dpo";
    options.loss_type = {trl.type};
    options.label_smoothing = trl.type == "robust" ? 0.2 : 0;
    const GroupLoss ours = loss_under(options, pair);
    EXPECT_NEAR(ours.loss, trl.loss, 1e-6);
    for (const float value : ours.gradient[0]) EXPECT_NEAR(value, trl.d_chosen, 1e-6);
    for (const float value : ours.gradient[1]) EXPECT_NEAR(value, trl.d_rejected, 1e-6);
  }
}

TEST(Objectives, DpoStaysFiniteAtHugeMargins) {
  TrainOptions options;
  options.method = "dpo";
  const GroupLoss wrong =
      loss_under(options, {{.reference = {0, 0}}, {.reference = {-1e4F, 0, 0}}});
  EXPECT_NEAR(wrong.loss, 0.3 * (1e4 - 2.25), 1e-3);
  EXPECT_FLOAT_EQ(wrong.gradient[0][0], -0.3F);
}

TEST(Objectives, TheLossOfKtoIsTrls) {
  TrainOptions options;
  options.method = "kto";
  options.desirable_weight = 1.5;
  options.undesirable_weight = 0.5;
  const auto row = [&](float label) {
    return loss_under(options, {{.label = label, .baseline = 2, .reference = {-2, -0.25F}}});
  };
  EXPECT_NEAR(row(1).loss, 0.8889999, 1e-6);
  EXPECT_NEAR(row(1).gradient[0][1], -0.1086358, 1e-6);
  EXPECT_NEAR(row(0).loss, 0.2036667, 1e-6);
  EXPECT_NEAR(row(0).gradient[0][1], 0.0362119, 1e-6);
}

}  // namespace
}  // namespace kbit::train
