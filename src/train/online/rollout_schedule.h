// Says which prompts are sampled when, and which completions each optimizer step trains on. As in
// TRL, batch sizes count completions, and a generation batch is cut into `steps_per_generation`
// per-device batches, which are used `num_iterations` times:
//
//   generation batch    |          0          |          1          |     with 2 per-device batches
//   per-device batch    | 0  | 1  | 0  | 1    | 0  | 1  | 0  | 1    |     and 2 iterations
//   optimizer step      |    0    |     1     |    2    |     3     |     accumulating 2 batches
//
// Unlike in TRL, the completions are not shuffled, so that those of a prompt stay together.
#pragma once

#include <cstdint>
#include <vector>

#include "kbit/train.h"
#include "train/data/batches.h"

namespace kbit::train {

/// The sizes of a generation batch.
struct GenerationShape {
  /// Throws an Error if the options do not give whole groups of `num_generations` completions.
  GenerationShape(const TrainOptions& options, int num_generations);

  std::int64_t completions() const { return batch_size * batches; }
  std::int64_t prompts() const { return completions() / group_size; }
  /// The per-device batches from one generation to the next.
  std::int64_t cycle() const { return batches * iterations; }
  /// Whether some completions are trained on after the policy that sampled them has changed.
  bool is_reused() const { return accumulation % cycle() != 0; }

  std::int64_t group_size;
  std::int64_t batch_size;
  std::int64_t accumulation;
  /// The per-device batches in a generation batch.
  std::int64_t batches;
  std::int64_t iterations;
};

class RolloutSchedule {
 public:
  /// Consecutive per-device batches of one generation batch.
  struct Part {
    /// The number of the generation batch in the run, from 0.
    std::int64_t generation = 0;
    std::int64_t first_batch = 0;
    std::int64_t batches = 0;
  };

  /// As in TRL, an epoch leaves out the `rows` that do not fill a generation batch. Too few for
  /// even one are repeated.
  RolloutSchedule(const TrainOptions& options, const GenerationShape& shape, std::int64_t rows);

  /// Returns a plan with the run's steps and epochs. Its indices stand for per-device batches.
  BatchPlan plan_batches(BatchOptions options) const;
  /// Returns what step `index`, from 0, trains on.
  std::vector<Part> parts_of(std::int64_t index) const;
  /// Returns the step at whose start a generation batch is sampled.
  std::int64_t first_step_of(std::int64_t generation) const;
  /// Returns the row of each prompt of a generation batch.
  std::vector<std::int64_t> rows_of(std::int64_t generation) const;

 private:
  GenerationShape shape_;
  std::int64_t rows_;
  bool shuffles_;
  std::uint64_t seed_;
  std::int64_t generations_per_epoch_;
  std::int64_t steps_per_epoch_;
};

}  // namespace kbit::train
