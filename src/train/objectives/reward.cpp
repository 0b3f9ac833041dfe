#include "train/objectives/reward.h"

#include <algorithm>
#include <cmath>

#include "train/method.h"
#include "train/objectives/data_source.h"
#include "train/objectives/preference.h"

namespace kbit::train {
namespace {

class RewardModeling final : public Method {
 public:
  explicit RewardModeling(const TrainOptions& given)
      : Method(given), centering_(given.center_rewards_coefficient.value_or(0)) {
    if (!(centering_ >= 0))
      throw error("--center-rewards-coefficient is {}", centering_).cure("give 0 or more");
  }

  void choose_rows(const OpenedModel& /*opened*/, DataOptions& rows) const override {
    rows.kind = RowKind::scored_pairs;
  }
  std::unique_ptr<Objective> objective() const override {
    return std::make_unique<RewardObjective>(centering_);
  }
  std::unique_ptr<BatchSource> batch_source(const MethodContext& context) override {
    return std::make_unique<DataSource>(context.plan);
  }

 private:
  double centering_;
};

}  // namespace

double RewardObjective::loss(std::span<const Sequence> group, std::span<const Outputs> outputs,
                             std::span<OutputGradient> gradient) const {
  const double chosen = outputs[0].values[0];
  const double rejected = outputs[1].values[0];
  const double lead = chosen - rejected - group[0].label;
  const double pull = 2 * centering_ * (chosen + rejected);
  gradient[0][0] = static_cast<float>(pull - sigmoid(-lead));
  gradient[1][0] = static_cast<float>(pull + sigmoid(-lead));
  return -log_sigmoid(lead) + centering_ * (chosen + rejected) * (chosen + rejected);
}

Metrics RewardObjective::metrics(std::span<const Group> /*groups*/,
                                 std::span<const GroupOutputs> outputs) const {
  double least = HUGE_VAL;
  double most = -HUGE_VAL;
  double sum = 0;
  double wins = 0;
  double margins = 0;
  for (const GroupOutputs& pair : outputs) {
    const double chosen = pair[0].values[0];
    const double rejected = pair[1].values[0];
    least = std::min({least, chosen, rejected});
    most = std::max({most, chosen, rejected});
    sum += chosen + rejected;
    wins += chosen > rejected ? 1 : 0;
    margins += chosen - rejected;
  }
  const auto pairs = static_cast<double>(outputs.size());
  return {{"min_reward", least},
          {"mean_reward", sum / (2 * pairs)},
          {"max_reward", most},
          {"accuracy", wins / pairs},
          {"margin", margins / pairs}};
}

MethodInfo reward_method() {
  return {.name = "reward",
          .learning_rate = 1e-4,
          .max_length = 1024,
          .disables_dropout = true,
          .make = make_method<RewardModeling>};
}

}  // namespace kbit::train
