// Generates answers to the rows of a data set, and scores them with the functions of `--metric`.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kbit/reward.h"
#include "train/eval/eval_prompts.h"
#include "train/eval/series.h"
#include "train/rewards/reward_set.h"

namespace kbit::train {

/// One model's answers to the prompts of a TaskMetric.
struct ScoredAnswers {
  /// The texts with any special tokens, and the answers as the metrics got them.
  std::vector<std::string> texts;
  RewardBatch batch;
  /// The scores of each answer, and of each example.
  RewardTable scores;
  std::vector<Series> series;
};

class TaskMetric {
 public:
  /// Throws an Error if the rows have no prompt, or lack a column that a metric needs. If `metrics`
  /// is empty, all answers of a chat are generated, and compared with the data's as "exact_match".
  /// `data` must have its Dataset::prompts, and outlive it.
  TaskMetric(RewardSet metrics, const MetricOptions& options, const Dataset& data,
             const ModelText& text, const std::string& eos_token, const DecoderSpec& spec,
             int batch);

  const EvalPrompts& prompts() const { return prompts_; }
  /// `adapter` is prepared, or null for the base model. `name` stands for the model in messages.
  ScoredAnswers measure(Backend& backend, Decoder& decoder, Compute compute,
                        const std::shared_ptr<const Adapter>& adapter,
                        const std::string& name) const;

 private:
  RewardTable exact_matches(const std::vector<std::string>& texts) const;

  RewardSet metrics_;
  EvalPrompts prompts_;
};

}  // namespace kbit::train
