#include "backend/rates.h"

#include <algorithm>

#include "backend/conformance/checks.h"
#include "base/clock.h"

namespace kbit {
namespace {

constexpr std::int64_t kTimedTokens = 384;

/// The rate of `work`, which does so many multiply-adds.
double mean_rate(Backend& backend, double multiply_adds, const std::function<void()>& work) {
  constexpr double kMinSeconds = 0.05;
  work();
  backend.wait();
  const Stopwatch clock;
  int rounds = 0;
  // Work may only be queued, so the clock is read after ever longer waits.
  for (; rounds == 0 || clock.seconds() < kMinSeconds; backend.wait()) {
    for (const int end = rounds + 1 + rounds / 4; rounds < end; ++rounds) work();
  }
  return multiply_adds * rounds / clock.seconds();
}

}  // namespace

double measure_matmul_rate(Backend& backend, MatrixFormat format) {
  const bool is_large = backend.capabilities().needs_large_batches;
  const std::int64_t tokens = is_large ? 2048 : kTimedTokens;
  format.rows = std::min<std::int64_t>(format.rows, is_large ? 4096 : 1024);
  format.cols = std::min<std::int64_t>(format.cols, is_large ? 4096 : 2048);
  Random random(0);
  const Weights weights{conformance::make_matrix(
      backend, format, conformance::random_normal(random, format.rows * format.cols))};
  const Tensor x = backend.upload(conformance::random_normal(random, tokens * format.cols), tokens);
  const Tensor dx = backend.temporary(DType::float32, x.rows(), x.cols());
  return mean_rate(backend, 2.0 * static_cast<double>(tokens * format.rows * format.cols), [&] {
    backend.linear_backward(backend.linear(x, {&weights, 1}, {}), {&weights, 1}, dx, Into::replace);
  });
}

double measure_lora_rate(Backend& backend) {
  constexpr std::int64_t kWidth = 1024;
  constexpr std::int64_t kRank = 16;
  const Tensor x = backend.upload(std::vector<float>(kTimedTokens * kWidth, 1), kTimedTokens);
  const Tensor a = backend.upload(std::vector<float>(kWidth * kRank, 1), kWidth);
  const Tensor y = backend.temporary(DType::float32, kTimedTokens, kRank);
  return mean_rate(backend, kTimedTokens * kWidth * kRank,
                   [&] { backend.matmul(x, a, 1, y, Into::replace); });
}

}  // namespace kbit
