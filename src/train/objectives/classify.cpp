#include "train/objectives/classify.h"

#include <algorithm>
#include <cmath>

#include "train/eval/confusion.h"
#include "train/head_training.h"
#include "train/method.h"
#include "train/objectives/data_source.h"
#include "train/optim/optimizer_config.h"

namespace kbit::train {
namespace {

class Classify final : public Method {
 public:
  using Method::Method;

  void choose_rows(const OpenedModel& opened, DataOptions& rows) const override {
    rows.kind = RowKind::classes;
    rows.classes = known_classes(opened);
  }
  std::unique_ptr<Objective> objective() const override {
    return std::make_unique<ClassifyObjective>();
  }
  std::unique_ptr<BatchSource> batch_source(const MethodContext& context) override {
    return std::make_unique<DataSource>(context.plan);
  }
};

}  // namespace

double ClassifyObjective::loss(std::span<const Sequence> group, std::span<const Outputs> outputs,
                               std::span<OutputGradient> gradient) const {
  const std::vector<float>& logits = outputs[0].values;
  const auto label = static_cast<size_t>(group[0].label);
  const double largest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  for (size_t i = 0; i < logits.size(); ++i)
    gradient[0][i] = static_cast<float>(std::exp(logits[i] - largest) / sum - (i == label ? 1 : 0));
  return largest + std::log(sum) - logits[label];
}

Metrics ClassifyObjective::metrics(std::span<const Group> groups,
                                   std::span<const GroupOutputs> outputs) const {
  Confusion confusion;
  for (size_t i = 0; i < groups.size(); ++i)
    confusion.add(static_cast<int>(groups[i][0].label), outputs[i][0].values);
  return {{"accuracy", confusion.accuracy()}, {"f1", confusion.macro_f1()}};
}

MethodInfo classify_method() {
  return {.name = "classify", .learning_rate = kSftLearningRate, .make = make_method<Classify>};
}

}  // namespace kbit::train
