// Checks of the optimizers.
#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/conformance/checks.h"
#include "backend/optimizer.h"
#include "base/arithmetic.h"

namespace kbit::conformance {
namespace {

/// Enough for several threads, with a short last block that ends inside a vector.
constexpr std::int64_t kOptimizedSize = 40 * kStateBlock + 37;

/// How far three steps move each parameter. Each step's rate depends on the gradient's norm.
std::vector<float> optimizer_moves(Backend& backend, UpdateRule rule, bool eight_bit) {
  Random random(1);
  const std::vector<float> start = random_normal(random, kOptimizedSize);
  const Tensor parameter = backend.upload(start);
  const Tensor state = backend.allocate(DType::uint8, divide_up(kOptimizedSize, kStateBlock),
                                        state_row_bytes(rule, eight_bit));
  backend.write(state, std::vector<std::byte>(state.bytes()).data());
  for (int i = 0; i < 3; ++i) {
    const Tensor gradient = backend.upload(random_normal(random, kOptimizedSize));
    const auto rate = static_cast<float>(30 / std::sqrt(backend.sum_of_squares({&gradient, 1})));
    const OptimizerStep step{.rule = rule,
                             .eight_bit = eight_bit,
                             .learning_rate = rate,
                             .gradient_scale = 0.5F,
                             .decay_factor = 0.99F,
                             // With round numbers, the mean whose sign Lion takes can be zero.
                             .first = {0.9F, 0.1234567F},
                             .second = {0.8F, 0.2F},
                             .slow = {0.95F, 0.05F},
                             .correction1 = 0.6F,
                             .correction2 = 0.7F,
                             .alpha = 2,
                             .epsilon = 0.01F};
    backend.optimize(parameter, gradient, 0, state.slice(0, 3), step);
    backend.optimize(parameter, gradient, 3, state.slice(3, state.rows() - 3), step);
    // The gradient is zero now, and only the parameter's own term is left.
    backend.optimize(parameter, gradient, 0, state.slice(0, 1),
                     {.learning_rate = 0.5F, .l2 = 0.1F});
  }
  std::vector<float> moves = backend.download<float>(parameter);
  for (size_t i = 0; i < moves.size(); ++i) moves[i] -= start[i];
  return moves;
}

}  // namespace

void check_optimizers(Backend& backend, ConformanceReport& report) {
  ReferenceBackend reference;
  for (const bool eight_bit : {false, true}) {
    double worst = 0;
    for (const UpdateRule rule : {UpdateRule::adamw, UpdateRule::ademamix, UpdateRule::lion,
                                  UpdateRule::rmsprop, UpdateRule::momentum, UpdateRule::sgd}) {
      const std::vector<float> actual = optimizer_moves(backend, rule, eight_bit);
      const std::vector<float> expected = optimizer_moves(reference, rule, eight_bit);
      double difference = 0;
      double size = 0;
      for (size_t i = 0; i < actual.size(); ++i) {
        report.digest = mix_bits(report.digest + std::bit_cast<std::uint32_t>(actual[i]));
        difference += std::pow(actual[i] - expected[i], 2);
        size += std::pow(expected[i], 2);
      }
      worst = std::isnan(difference) ? HUGE_VAL : std::max(worst, std::sqrt(difference / size));
    }
    // In 8 bits, the last bit of a moment can choose another code.
    const double limit = eight_bit ? 1e-3 : 4e-6;
    report.checks.push_back({backend.info().isa,
                             eight_bit ? "optimizer: 8-bit state" : "optimizer: 32-bit state",
                             worst <= limit, worst, limit});
  }
}

}  // namespace kbit::conformance
