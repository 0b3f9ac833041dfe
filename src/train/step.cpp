#include "train/step.h"

#include <cmath>
#include <numeric>

#include "base/progress.h"
#include "base/random.h"

namespace kbit::train {

std::vector<PassRows> passes_of(std::span<const MicroBatch> batches,
                                std::span<const Example> examples, const PassLimits& limits) {
  std::vector<PassRows> passes;
  for (const MicroBatch& batch : batches) {
    std::int64_t room = 0;
    for (const std::int64_t index : batch) {
      const std::int64_t length = std::ssize(examples[index].ids);
      if (length > room || std::ssize(passes.back()) == limits.rows) {
        passes.emplace_back();
        room = limits.tokens;
      }
      passes.back().push_back(&examples[index]);
      room -= length;
    }
  }
  return passes;
}

StepResult take_step(Learner& learner, Optimizer& optimizer, std::span<const PassRows> passes,
                     std::int64_t count, double rate, std::uint64_t seed) {
  StepResult result;
  double trained = 0;
  for (const PassRows& pass : passes) {
    for (const Example* row : pass) {
      trained += static_cast<double>(row->trained_tokens());
      result.tokens += std::ssize(row->ids);
    }
  }
  Random seeds(seed);
  for (const PassRows& pass : passes) {
    const Score score = learner.learn(pass, static_cast<float>(1 / trained), seeds.bits());
    result.loss += score.loss / trained;
    result.accuracy += score.hits / trained;
  }
  result.grad_norm = optimizer.gradient_norm();
  result.is_applied = std::isfinite(result.loss) && std::isfinite(result.grad_norm);
  if (result.is_applied) {
    optimizer.step(count, rate, result.grad_norm);
  } else {
    optimizer.clear_gradients();
  }
  return result;
}

Score mean_score(Learner& learner, std::span<const Example> examples, const PassLimits& limits) {
  MicroBatch all(examples.size());
  std::iota(all.begin(), all.end(), 0);
  Progress progress("scoring", examples.size(), Progress::Unit::items);
  Score sum;
  for (const PassRows& pass : passes_of({&all, 1}, examples, limits)) {
    const Score score = learner.score(pass);
    sum = {sum.loss + score.loss, sum.hits + score.hits};
    progress.advance(pass.size());
  }
  std::int64_t trained = 0;
  for (const Example& example : examples) trained += example.trained_tokens();
  return {sum.loss / static_cast<double>(trained), sum.hits / static_cast<double>(trained)};
}

}  // namespace kbit::train
