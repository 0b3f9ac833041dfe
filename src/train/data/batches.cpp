#include "train/data/batches.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <string_view>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "runtime/example.h"
#include "train/data/shuffle.h"

namespace kbit::train {
namespace {

/// The product of two counts of this size still fits in 64 bits.
constexpr std::int64_t kMaxCount = 2'000'000'000;

void require_count(std::string_view option, std::int64_t value) {
  if (value >= 1 && value <= kMaxCount) return;
  throw error("{} is {}", option, value).cure("give a number from 1 to {}", kMaxCount);
}

std::int64_t steps_of_run(const BatchOptions& options, std::int64_t steps_per_epoch) {
  if (options.max_steps != 0) {
    require_count(spell_options("--max-steps"), options.max_steps);
    return options.max_steps;
  }
  const double steps = std::ceil(options.num_train_epochs * static_cast<double>(steps_per_epoch));
  if (!(steps >= 1 && steps <= kMaxCount)) {
    throw error("--num-train-epochs {} gives {} steps", options.num_train_epochs, steps)
        .cure("give a number that makes from 1 to {} steps, or --max-steps", kMaxCount);
  }
  return static_cast<std::int64_t>(steps);
}

std::vector<std::int64_t> order_of(std::int64_t count, const BatchOptions& options,
                                   std::int64_t stream) {
  if (options.shuffle) return shuffled(count, options.seed, stream);
  std::vector<std::int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

}  // namespace

BatchPlan::BatchPlan(std::vector<std::int64_t> lengths, const BatchOptions& options)
    : lengths_(std::move(lengths)), options_(options) {
  KBIT_CHECK(!lengths_.empty());
  require_count(spell_options("--per-device-train-batch-size"),
                options.per_device_train_batch_size);
  require_count(spell_options("--gradient-accumulation-steps"),
                options.gradient_accumulation_steps);
  require_count(spell_options("--max-length"), options.max_length);

  if (options.packing) {
    const std::int64_t count = std::ssize(lengths_);
    const auto length_of = [&](std::int64_t example) { return lengths_[example]; };
    packs_ = group_in_order<std::int64_t>(order_of(count, options, kPackingStream), length_of,
                                          options.per_device_train_batch_size * options.max_length,
                                          count);
  }
  const std::vector<BatchIndices> batches = batches_of(0);
  batches_per_epoch_ = std::ssize(batches);
  steps_per_epoch_ = divide_up(batches_per_epoch_, options.gradient_accumulation_steps);
  steps_ = steps_of_run(options, steps_per_epoch_);

  for (const BatchIndices& batch : batches) {
    std::int64_t tokens = 0;
    for (const std::int64_t example : batch) tokens += lengths_[example];
    largest_tokens_ = std::max(largest_tokens_, tokens);
    largest_rows_ = std::max<std::int64_t>(largest_rows_, std::ssize(batch));
  }
  if (options.shuffle && options.shuffles_each_epoch && !options.packing &&
      steps_ > steps_per_epoch_) {
    // A later epoch's shuffle may put the longest examples in one batch.
    std::vector<std::int64_t> longest(largest_rows_);
    std::ranges::partial_sort_copy(lengths_, longest, std::greater());
    largest_tokens_ = std::reduce(longest.begin(), longest.end());
  }
}

std::vector<BatchIndices> BatchPlan::batches_of(std::int64_t epoch) const {
  if (!options_.shuffles_each_epoch) epoch = 0;
  std::vector<BatchIndices> batches;
  if (options_.packing) {
    batches.reserve(packs_.size());
    for (const std::int64_t pack : order_of(std::ssize(packs_), options_, epoch)) {
      batches.push_back(packs_[pack]);
    }
    return batches;
  }
  for (const std::int64_t example : order_of(std::ssize(lengths_), options_, epoch)) {
    if (batches.empty() || std::ssize(batches.back()) == options_.per_device_train_batch_size) {
      batches.emplace_back();
    }
    batches.back().push_back(example);
  }
  return batches;
}

std::vector<BatchIndices> BatchPlan::step(std::int64_t index) const {
  KBIT_CHECK(index >= 0 && index < steps_);
  if (const std::int64_t epoch = index / steps_per_epoch_; epoch != cached_epoch_) {
    cached_batches_ = batches_of(epoch);
    cached_epoch_ = epoch;
  }
  const std::int64_t window = options_.gradient_accumulation_steps;
  const std::int64_t first = index % steps_per_epoch_ * window;
  return {cached_batches_.begin() + first,
          cached_batches_.begin() + std::min(first + window, batches_per_epoch_)};
}

double BatchPlan::epoch_after(std::int64_t steps) const {
  const std::int64_t epochs = steps / steps_per_epoch_;
  const std::int64_t batches = steps % steps_per_epoch_ * options_.gradient_accumulation_steps;
  return static_cast<double>(epochs) +
         static_cast<double>(batches) / static_cast<double>(batches_per_epoch_);
}

}  // namespace kbit::train
