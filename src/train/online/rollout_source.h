// Rollouts as a batch source: completions that kbit's own engine samples from the adapter that is
// being trained, on the same weights.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "runtime/completion_sampler.h"
#include "train/method.h"
#include "train/online/policy_snapshot.h"
#include "train/online/rollout_memory.h"
#include "train/online/rollout_schedule.h"
#include "train/report/reporter.h"

namespace kbit::train {

/// A prompt with one sampled completion.
struct Rollout {
  /// Its trained tokens are the completion's, the stop token included.
  Example example;
  /// It points to `example`, and has the sampler's log-probabilities.
  Sequence sequence;
  /// The prompt's place in the generation batch, and its row in the data.
  std::int64_t group = 0;
  std::int64_t row = 0;
  /// Whether the completion reached its limit before a stop token.
  bool is_truncated = false;
  /// Whether its tokens are left out of the loss and of the loss's divisor.
  bool is_masked = false;
  /// Whether it gets no pass, because it is masked or its gradient is 0.
  bool is_skipped = false;

  std::span<const TokenId> completion() const {
    return std::span(example.ids).last(sequence.sampler.size());
  }
  std::int64_t loss_tokens() const { return is_masked ? 0 : std::ssize(sequence.sampler); }
};

/// The completions that one policy sampled at once. Those of a prompt are adjacent.
struct GenerationBatch {
  const Dataset* data = nullptr;
  bool is_held_out = false;
  /// The steps that had been taken when it was sampled.
  std::int64_t step = 0;
  std::int64_t group_size = 1;
  /// The per-device batches that it is cut into.
  std::int64_t batches = 1;
  /// Whether it is trained on after the policy has changed.
  bool is_reused = false;
  /// Sequences point into this vector, so it must not be copied.
  std::vector<Rollout> rollouts;
  Metrics metrics;
};

/// Consecutive per-device batches of a generation batch.
struct RolloutSlice {
  const GenerationBatch& generation;
  std::span<const Rollout> rollouts;
  std::int64_t batches;
};

/// Returns a group for each prompt, with the sequences of its rollouts that are not skipped.
std::vector<Group> groups_of(std::span<const Rollout> rollouts);

/// A completion's seed follows from the run's seed, its generation batch, its prompt's place in
/// that, and its own place in the group. Held-out prompts get the same seeds in every evaluation.
class RolloutSource : public BatchSource {
 public:
  struct Settings {
    GenerationShape shape;
    /// The completions of each held-out prompt.
    std::int64_t held_out_group_size;
    RolloutNeeds needs;
  };

  RolloutSource(const TrainOptions& options, const MethodContext& context,
                const Settings& settings);

  Step step(std::int64_t index) final;
  Step held_out(std::int64_t steps) final;
  void save(const fs::path& checkpoint, std::int64_t steps) const override;
  void restore(const fs::path& checkpoint, std::int64_t steps) override;

 protected:
  /// Runs once for each generation batch, while the policy is the one that sampled it. It may
  /// change the rollouts' labels, and add metrics. By default it shows the first completion.
  virtual void label(GenerationBatch& generation);
  /// Returns the groups of a step or an evaluation. By default, its loss is the mean over tokens.
  virtual GroupBatch batch_of(std::span<const RolloutSlice> slices) const;

  const MethodContext& context() const { return context_; }
  /// Returns the completion's text, without special tokens or its stop token.
  std::string completion_text(const Rollout& rollout) const;
  /// Returns the texts that the terminal shows of a rollout.
  ShownRollout shown(const Rollout& rollout) const;

 private:
  const GenerationBatch& generation_at(std::int64_t number, std::int64_t index);
  /// Samples and labels the completions of `rows`. `stream` decides their seeds.
  void fill(GenerationBatch& generation, std::span<const std::int64_t> rows, std::int64_t stream);
  Step step_of(std::span<const RolloutSlice> slices) const;

  MethodContext context_;
  Settings settings_;
  std::uint64_t seed_;
  RolloutSchedule schedule_;
  SamplerSettings sampler_;
  /// The generation batches of the current step, by their number.
  std::map<std::int64_t, GenerationBatch> generations_;
  /// The policies that sampled them, if they are reused.
  std::map<std::int64_t, PolicySnapshot> policies_;
  GenerationBatch held_out_;
};

}  // namespace kbit::train
