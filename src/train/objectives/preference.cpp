#include "train/objectives/preference.h"

#include <numeric>
#include <utility>

#include "train/step.h"

namespace kbit::train {

double log_ratio(const Sequence& sequence, const Outputs& outputs) {
  return outputs.sum() - std::accumulate(sequence.reference.begin(), sequence.reference.end(), 0.0);
}

double positive_beta(const TrainOptions& options) {
  const double beta = options.beta.value_or(0);
  if (beta > 0) return beta;
  throw error("--beta is {}, so --method {} would learn nothing", beta, options.method)
      .cure("give a number above 0, such as 0.1");
}

void PreferenceMetrics::add(const Sequence& sequence, const Outputs& outputs, bool is_chosen) {
  Side& side = is_chosen ? chosen_ : rejected_;
  ++side.completions;
  side.logprobs += outputs.sum();
  side.log_ratios += log_ratio(sequence, outputs);
  side.tokens.add(outputs);
  all_tokens_.add(outputs);
}

Metrics PreferenceMetrics::means() const {
  Metrics metrics{{"entropy", all_tokens_.entropy()}};
  const auto reward = [&](const Side& side) { return beta_ * side.log_ratios / side.completions; };
  const auto add_side = [&](const std::string& name, const Side& side) {
    if (side.completions == 0) return;
    metrics.push_back({"logits/" + name, side.tokens.mean_logit()});
    metrics.push_back({"logps/" + name, side.logprobs / side.completions});
    metrics.push_back({"rewards/" + name, reward(side)});
  };
  add_side("chosen", chosen_);
  add_side("rejected", rejected_);
  if (chosen_.completions > 0 && rejected_.completions > 0)
    metrics.push_back({"rewards/margins", reward(chosen_) - reward(rejected_)});
  return metrics;
}

std::uint64_t ReferenceCache::bytes(const TrainingData& data) {
  // This covers a sequence's part of the hash table, its vector and malloc's overhead.
  constexpr std::uint64_t kOverhead = 128;
  std::uint64_t total = 0;
  for (const Dataset* part : {&data.train, &data.held_out})
    total += part->examples.size() * kOverhead + part->trained_tokens() * sizeof(float);
  return total;
}

void ReferenceCache::fill(Step& step) {
  std::vector<Group> missing;
  for (const GroupBatch& batch : step.batches) {
    for (const Group& group : batch.groups) {
      if (!known_.contains(group.front().example)) missing.push_back(group);
    }
  }
  add_reference(runner_, reference_, missing);
  for (Group& group : missing) {
    std::vector<std::vector<float>>& logprobs = known_[group.front().example];
    for (Sequence& sequence : group) logprobs.push_back(std::move(sequence.reference));
  }
  for (GroupBatch& batch : step.batches) {
    for (Group& group : batch.groups) {
      const std::vector<std::vector<float>>& logprobs = known_.at(group.front().example);
      for (size_t i = 0; i < group.size(); ++i) group[i].reference = logprobs[i];
    }
  }
}

}  // namespace kbit::train
