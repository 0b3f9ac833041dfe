#include "train/objectives/sft.h"

#include <algorithm>

#include "options/methods.h"
#include "train/method.h"
#include "train/objectives/data_source.h"
#include "train/optim/optimizer_config.h"

namespace kbit::train {
namespace {

class SftSource final : public DataSource {
 public:
  using DataSource::DataSource;

 private:
  Step make_step(const Dataset& data, std::span<const BatchIndices> batches) override {
    return sft_step(data.examples, batches);
  }
};

class Sft final : public Method {
 public:
  explicit Sft(const TrainOptions& given) : Method(given) { options::require_sft_loss(given); }

  void choose_rows(const OpenedModel& /*opened*/, DataOptions& rows) const override {
    rows.kind = RowKind::answers;
    rows.refuses_pairs = options().method.empty();
  }
  std::unique_ptr<Objective> objective() const override { return std::make_unique<SftObjective>(); }
  std::unique_ptr<BatchSource> batch_source(const MethodContext& context) override {
    return std::make_unique<SftSource>(context.plan);
  }
};

}  // namespace

double SftObjective::loss(std::span<const Sequence> /*group*/, std::span<const Outputs> outputs,
                          std::span<OutputGradient> gradient) const {
  double sum = 0;
  for (const Outputs& own : outputs) sum -= own.sum();
  for (OutputGradient& own : gradient) std::ranges::fill(own, -1.0F);
  return sum;
}

Metrics SftObjective::metrics(std::span<const Group> /*groups*/,
                              std::span<const GroupOutputs> outputs) const {
  TokenMeans means;
  for (const GroupOutputs& group : outputs) means.add(group.front());
  return {{"mean_token_accuracy", means.accuracy()}};
}

Step sft_step(std::span<const Example> examples, std::span<const BatchIndices> batches) {
  Step step;
  double trained = 0;
  for (const BatchIndices& indices : batches) {
    GroupBatch& batch = step.batches.emplace_back();
    batch.metric_weight = 0;
    for (const std::int64_t index : indices) {
      batch.groups.push_back({Sequence{&examples[index]}});
      batch.metric_weight += static_cast<double>(examples[index].trained_tokens());
    }
    trained += batch.metric_weight;
  }
  for (GroupBatch& batch : step.batches) batch.divisor = trained;
  return step;
}

MethodInfo sft_method() {
  return {.name = "sft", .learning_rate = kSftLearningRate, .make = make_method<Sft>};
}

}  // namespace kbit::train
