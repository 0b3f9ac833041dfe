// The CPU's grouped matmul with LoRA, whose experts run on one thread each or on all threads.
#include <algorithm>
#include <vector>

#include <gtest/gtest.h>

#include "backend/conformance/checks.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"

namespace kbit {
namespace {

/// Expert 0 is every token's first choice, and the other experts take turns as its second.
class SkewedExperts {
 public:
  static constexpr int kTokens = 100;
  static constexpr int kExperts = 7;
  static constexpr int kInputs = 320;
  static constexpr int kOutputs = 200;

  SkewedExperts(int threads, int rank) : backend_(cpu::available_isas().front(), threads) {
    const MatrixFormat format{
        .rows = kOutputs, .cols = kInputs, .scheme = conformance::kNf4, .compute = Compute::fast};
    for (int expert = 0; expert < kExperts; ++expert) {
      groups_.push_back({{conformance::make_matrix(
          backend_, format, conformance::random_normal(random_, kOutputs * kInputs, 0.1F))}});
      factors_.push_back({.a = values(rank, kInputs),
                          .b = values(kOutputs, rank),
                          .scale = 0.3F,
                          .a_gradient = values(rank, kInputs),
                          .b_gradient = values(kOutputs, rank)});
    }
    std::vector<std::int32_t> chosen;
    for (int token = 0; token < kTokens; ++token)
      chosen.insert(chosen.end(), {0, 1 + token % (kExperts - 1)});
    choices_ = backend_.upload(chosen).reshaped(kTokens, 2);
    x_ = values(kTokens, kInputs);
  }

  std::vector<float> forward(int tokens) {
    const GroupedLora update{factors_};
    const Tensor x = x_.slice(0, tokens);
    const Tensor choices = choices_.slice(0, tokens);
    const Tensor y = backend_.grouped_linear(x, choices, groups_, {});
    backend_.add_grouped_lora(x, choices, {&update, 1}, y);
    return backend_.download<float>(y);
  }

  /// The gradients of the input and of all factors.
  std::vector<float> backward() {
    const GroupedLora update{factors_};
    std::vector<Tensor> results{backend_.grouped_linear_backward(
        values(2 * kTokens, kOutputs), choices_, groups_, {&update, 1}, x_, kTokens)};
    for (const ExpertLora& lora : factors_)
      results.insert(results.end(), {lora.a_gradient, lora.b_gradient});
    return conformance::joined(results);
  }

 private:
  Tensor values(std::int64_t rows, std::int64_t cols) {
    return conformance::random_tensor(backend_, random_, rows, cols, 0.2F);
  }

  cpu::CpuBackend backend_;
  Random random_{5};
  std::vector<std::vector<Weights>> groups_;
  std::vector<ExpertLora> factors_;
  Tensor choices_;
  Tensor x_;
};

TEST(GroupedLora, GivesTheSameBitsInAnyBatchAndOnAnyNumberOfThreads) {
  for (const int rank : {5, 96}) {
    SkewedExperts one(1, rank);
    SkewedExperts three(3, rank);
    const std::vector<float> whole = one.forward(SkewedExperts::kTokens);
    for (const int tokens : {1, 7, SkewedExperts::kTokens}) {
      const std::vector<float> part = three.forward(tokens);
      EXPECT_TRUE(std::equal(part.begin(), part.end(), whole.begin()))
          << tokens << " tokens, rank " << rank;
    }
    EXPECT_TRUE(one.backward() == three.backward()) << "rank " << rank;
  }
}

}  // namespace
}  // namespace kbit
