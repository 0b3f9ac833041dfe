// The seam between the training loop and a training method. A BatchSource says which sequences a
// step trains on, and an Objective turns their outputs into a loss, its gradient and metrics. Both
// are host code, and run only on the driver.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/files.h"
#include "kbit/error.h"
#include "kbit/train_log.h"
#include "runtime/example.h"
#include "runtime/outputs.h"

namespace kbit::train {

/// A sequence, with all that its objective needs beside the outputs. A method leaves the fields
/// that it does not use alone.
struct Sequence {
  /// The BatchSource keeps it alive until its next call of the same function.
  const Example* example = nullptr;
  /// A class, KTO's desirability (1 or 0), a margin or an advantage.
  float label = 0;
  /// KTO's reference point.
  float baseline = 0;
  /// A factor of its loss, where the divisor of its batch is not enough.
  float weight = 1;
  /// The log-probability of each trained token under the reference model.
  std::vector<float> reference;
  /// For a sampled completion, those of the policy that sampled it: as the sampler computed them,
  /// and, if that policy is no longer the one that is trained, as a training pass does.
  std::vector<float> sampler;
  std::vector<float> old;
};

/// Sequences whose loss is computed together: an SFT row, a pair, or the rollouts of one prompt.
/// The prompt that they share with the first of them is computed once.
using Group = std::vector<Sequence>;
/// The outputs of each sequence of a group.
using GroupOutputs = std::vector<Outputs>;

/// One per-device batch. Its loss is the sum of its groups' losses, divided by `divisor`.
struct GroupBatch {
  std::vector<Group> groups;
  double divisor = 1;
  /// Its weight in the means of the step's metrics.
  double metric_weight = 1;
};

/// The work of one optimizer step or evaluation, whose loss is the sum of its batches' losses. A
/// step without groups is applied with a gradient of zero.
struct Step {
  std::vector<GroupBatch> batches;
  /// What the source itself has measured, such as rewards.
  Metrics metrics;
  /// The tokens that the run's count grows by, unless those are the tokens of `batches`.
  std::optional<std::int64_t> tokens;
};

class Objective {
 public:
  virtual ~Objective() = default;

  virtual OutputSpec outputs() const { return {}; }
  /// Returns a group's loss, and writes its derivative by each output to `gradient`, which arrives
  /// with the shape of `outputs` and filled with zeros.
  virtual double loss(std::span<const Sequence> group, std::span<const Outputs> outputs,
                      std::span<OutputGradient> gradient) const = 0;
  /// Returns the metrics of a batch under TRL's names. A step reports each one's mean over the
  /// batches that have it.
  virtual Metrics metrics(std::span<const Group> groups,
                          std::span<const GroupOutputs> outputs) const = 0;

  /// Whether the loss is a sum over sequences, so that `loss` may get any part of a group. If not,
  /// a group that exceeds a micro-batch takes a second forward pass.
  virtual bool is_separable() const { return false; }
  /// The derivative, if it is the same constant for every output. The LM head can then apply it at
  /// once. All batches of a step must have the same divisor.
  virtual std::optional<float> constant_gradient() const { return {}; }
};

/// Training has reached numbers that are not finite, so no checkpoint is saved on the way out.
struct Diverged : Error {
  explicit Diverged(const Error& failure) : Error(failure) {}
};

class BatchSource {
 public:
  virtual ~BatchSource() = default;

  /// Returns step `index`, from 0. It may run the model, but must depend only on the adapter, the
  /// settings and `index`, so that a resumed run repeats it.
  virtual Step step(std::int64_t index) = 0;
  /// Returns the held-out groups, for the evaluation after `steps` steps.
  virtual Step held_out(std::int64_t steps) = 0;

  /// A source whose steps depend on earlier ones keeps that state in each checkpoint, which follows
  /// so many `steps`.
  virtual void save(const fs::path& /*checkpoint*/, std::int64_t /*steps*/) const {}
  virtual void restore(const fs::path& /*checkpoint*/, std::int64_t /*steps*/) {}
  /// Runs after the last step and its evaluation.
  virtual void finish() {}
};

}  // namespace kbit::train
