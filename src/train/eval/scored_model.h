// One model of `kbit eval --data`, with the rows as it reads them.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kbit/train.h"
#include "runtime/micro_batch_runner.h"
#include "runtime/opened_model.h"
#include "train/eval/task_metric.h"
#include "train/memory.h"

namespace kbit::train {

/// The scores of a base, or of a base with an adapter.
struct Measurement {
  /// Its `figures` are left empty, since their differences depend on the other models.
  RowScore score;
  ScoredAnswers answers;
  std::vector<Series> series;
};

/// A loaded base model, which all its adapters share.
struct LoadedBase {
  Backend& backend;
  Decoder& decoder;
  const LoadPlan& plan;
  MicroBatchLimits limits;
};

class ScoredModel {
 public:
  /// Reads the data, and checks all that needs no weights. `opened` must outlive it.
  ScoredModel(const OpenedModel& opened, const RowEvalOptions& options, const DataOptions& sources,
              const RewardSet& metrics);
  ScoredModel(const ScoredModel&) = delete;
  ScoredModel& operator=(const ScoredModel&) = delete;

  /// Raises `needs` to what this model's rows, answers and adapter take.
  void add_needs(const LoadPlan& plan, MemoryNeeds& needs) const;
  /// Whether one base would get the same scores on the rows of both.
  bool has_same_rows(const ScoredModel& other) const;
  /// `adapter` is null for the base alone. `name` stands for the model in messages.
  Measurement measure(const LoadedBase& base, const std::shared_ptr<const Adapter>& adapter,
                      const std::string& name) const;
  /// Returns a result without any scores.
  RowEvaluation describe(const LoadPlan& plan, const TrainingMemory& memory) const;

 private:
  void add_token_scores(const LoadedBase& base, const Adapter* adapter, Measurement& result) const;

  const OpenedModel& opened_;
  int max_length_;
  ModelText text_;
  TrainingData data_;
  std::optional<TaskMetric> task_;
};

/// Whether the options ask for generated answers.
inline bool generates_answers(const RowEvalOptions& options) {
  return options.generate || !options.metric.empty() || !options.save_answers.empty();
}

}  // namespace kbit::train
