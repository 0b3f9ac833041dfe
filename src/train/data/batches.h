// Assigns examples to optimizer steps: shuffling, packing and gradient accumulation.
#pragma once

#include <cstdint>
#include <vector>

namespace kbit::train {

struct BatchOptions {
  std::int64_t per_device_train_batch_size = 8;
  std::int64_t gradient_accumulation_steps = 1;
  double num_train_epochs = 1;
  /// A positive value overrides `num_train_epochs`.
  std::int64_t max_steps = 0;
  bool shuffle = true;
  /// Otherwise every epoch has the order of the first.
  bool shuffles_each_epoch = true;
  /// Packing fills each batch with whole examples, up to batch size × `max_length` tokens.
  bool packing = false;
  std::int64_t max_length = 2048;
  std::uint64_t seed = 42;
};

/// The indices of the examples in one per-device batch.
using BatchIndices = std::vector<std::int64_t>;

/// The batches of a run. Those of a step depend only on the lengths, the options and the step's
/// number. It is not thread-safe.
class BatchPlan {
 public:
  /// Throws an Error if an option is out of range. `lengths` must not be empty.
  BatchPlan(std::vector<std::int64_t> lengths, const BatchOptions& options);

  std::int64_t steps() const { return steps_; }
  std::int64_t steps_per_epoch() const { return steps_per_epoch_; }
  /// Returns the batches whose gradients step `index` (from 0) accumulates. The last step of an
  /// epoch may have fewer.
  std::vector<BatchIndices> step(std::int64_t index) const;
  /// Returns the `epoch` that transformers' Trainer reports after `steps` steps.
  double epoch_after(std::int64_t steps) const;

  /// Upper bounds on the tokens and the rows in any batch of the run.
  std::int64_t largest_tokens() const { return largest_tokens_; }
  std::int64_t largest_rows() const { return largest_rows_; }

 private:
  std::vector<BatchIndices> batches_of(std::int64_t epoch) const;

  std::vector<std::int64_t> lengths_;
  BatchOptions options_;
  /// The packed batches, if packing is on. Each epoch takes them in a different order.
  std::vector<BatchIndices> packs_;
  std::int64_t batches_per_epoch_ = 0;
  std::int64_t steps_per_epoch_ = 0;
  std::int64_t steps_ = 0;
  std::int64_t largest_tokens_ = 0;
  std::int64_t largest_rows_ = 0;
  mutable std::int64_t cached_epoch_ = -1;
  mutable std::vector<BatchIndices> cached_batches_;
};

}  // namespace kbit::train
