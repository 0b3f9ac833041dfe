#include "train/step.h"

#include <cmath>
#include <numeric>

namespace kbit::train {

std::vector<MicroBatch> split_into_micro_batches(std::span<const BatchIndices> batches,
                                                 std::span<const Example> examples,
                                                 const MicroBatchLimits& limits) {
  std::vector<MicroBatch> micro_batches;
  for (const BatchIndices& batch : batches) {
    MicroBatch rows;
    for (const std::int64_t index : batch) rows.push_back(&examples[index]);
    add_micro_batches(rows, limits, micro_batches);
  }
  return micro_batches;
}

StepResult take_step(MicroBatchRunner& runner, Optimizer& optimizer,
                     std::span<const MicroBatch> micro_batches, std::int64_t count,
                     double learning_rate, std::uint64_t seed) {
  StepResult result;
  double trained = 0;
  for (const MicroBatch& micro_batch : micro_batches) {
    for (const Example* row : micro_batch) {
      trained += static_cast<double>(row->trained_tokens());
      result.tokens += std::ssize(row->ids);
    }
  }
  const Score score =
      runner.accumulate_gradients(micro_batches, static_cast<float>(1 / trained), seed);
  result.loss = score.loss / trained;
  result.accuracy = score.hits / trained;
  result.grad_norm = optimizer.gradient_norm();
  result.is_applied = std::isfinite(result.loss) && std::isfinite(result.grad_norm);
  if (result.is_applied) {
    optimizer.step(count, learning_rate, result.grad_norm);
  } else {
    optimizer.clear_gradients();
  }
  return result;
}

Score mean_score(MicroBatchRunner& runner, std::span<const Example> examples,
                 const MicroBatchLimits& limits) {
  BatchIndices all(examples.size());
  std::iota(all.begin(), all.end(), 0);
  const Score sum = runner.evaluate_all(split_into_micro_batches({&all, 1}, examples, limits));
  std::int64_t trained = 0;
  for (const Example& example : examples) trained += example.trained_tokens();
  return {sum.loss / static_cast<double>(trained), sum.hits / static_cast<double>(trained)};
}

}  // namespace kbit::train
