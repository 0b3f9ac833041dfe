// Which examples each optimizer step learns from.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace kbit::train {

struct BatchOptions {
  std::int64_t per_device_train_batch_size = 8;
  std::int64_t gradient_accumulation_steps = 1;
  double num_train_epochs = 1;
  /// Overrides the epochs if positive.
  std::int64_t max_steps = 0;
  bool shuffle = true;
  /// Fills a micro-batch with whole examples, up to the batch size times `max_length` in tokens.
  bool packing = false;
  std::int64_t max_length = 2048;
  std::uint64_t seed = 42;
};

/// Indices of examples.
using BatchIndices = std::vector<std::int64_t>;

/// The steps of a run, each a function of the lengths, the options and its number alone. One thread
/// uses a plan at a time.
class BatchPlan {
 public:
  /// Throws an Error if an option is out of range. `lengths` must not be empty.
  BatchPlan(std::vector<std::int64_t> lengths, const BatchOptions& options);

  std::int64_t steps() const { return steps_; }
  std::int64_t steps_per_epoch() const { return steps_per_epoch_; }
  /// The micro-batches of a step, counted from 0. The last step of an epoch may have fewer.
  std::vector<BatchIndices> step(std::int64_t index) const;
  /// Trainer's `epoch` once so many steps are done.
  double epoch_after(std::int64_t steps) const;

  /// No micro-batch of the run is larger in either respect.
  std::int64_t largest_tokens() const { return largest_tokens_; }
  std::int64_t largest_rows() const { return largest_rows_; }

 private:
  std::vector<BatchIndices> batches_of(std::int64_t epoch) const;

  std::vector<std::int64_t> lengths_;
  BatchOptions options_;
  /// With packing, the micro-batches that every epoch takes in an order of its own.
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
