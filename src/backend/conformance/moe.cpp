// MoE routing, the clamped SwiGLU, and the grouped matmul's LoRA updates and backward pass.
#include <array>
#include <vector>

#include "backend/conformance/checks.h"

namespace kbit::conformance {
namespace {

void check_routing(Checks& checks) {
  constexpr int kExperts = 40;
  constexpr RouterScore kSigmoid = RouterScore::sigmoid;
  for (const RouterParams& params : {RouterParams{4},
                                     {4, RouterScore::softmax, false},
                                     {4, kSigmoid, false, 1.5F},
                                     {6, kSigmoid, true, 2.5F, 8, 3},
                                     {2, kSigmoid, true, 1, 20, 1}}) {
    checks.compare("MoE routing", {2e-6, 1e-5}, [&](Backend& backend, Random& random) {
      const Tensor logits = random_tensor(backend, random, 3, kExperts);
      const Tensor extra = random_tensor(backend, random, 1, kExperts, 0.5F);
      const Routing routing = backend.moe_route(
          logits, params,
          params.score == kSigmoid ? RouterTensors{extra} : RouterTensors{{}, extra});
      const Tensor dy = random_tensor(backend, random, 3, params.top_k);
      return joined({routing.weights, backend.moe_route_backward(logits, params, routing, dy)});
    });
  }
}

void check_combining(Checks& checks) {
  checks.compare("MoE, backward", {1e-6, 5e-6}, [&](Backend& backend, Random& random) {
    const Tensor y = random_tensor(backend, random, 12, 21);
    const Tensor weights = random_tensor(backend, random, 3, 4);
    const auto [d_rows, d_weights] =
        backend.moe_combine_backward(y, weights, random_tensor(backend, random, 3, 21));
    return joined({d_rows, d_weights});
  });
}

void check_clamped_swiglu(Checks& checks) {
  checks.compare("clamped SwiGLU", {2e-6, 1e-5}, [&](Backend& backend, Random& random) {
    const ClampedSwiglu params{1.702F, 2};
    const Tensor y = random_tensor(backend, random, 2, 2 * 275, 2);
    const Tensor dy = random_tensor(backend, random, 2, 275);
    return joined(
        {backend.clamped_swiglu(y, params), backend.clamped_swiglu_backward(y, params, dy)});
  });
}

/// The experts differ in their ranks, and each of the two updates leaves one expert alone.
void check_grouped_lora(Checks& checks, int tokens, bool shares_inputs) {
  constexpr int kExperts = 5;
  constexpr int kTopK = 2;
  constexpr int kInputs = 76;
  constexpr int kOutputs = 36;
  checks.compare("MoE: LoRA and backward", {8e-6, 5e-5}, [&](Backend& backend, Random& random) {
    const auto values = [&](std::int64_t rows, std::int64_t cols) {
      return random_tensor(backend, random, rows, cols, 0.2F);
    };
    std::vector<std::vector<Weights>> groups(kExperts);
    std::array<std::vector<ExpertLora>, 2> factors;
    std::vector<Tensor> results;
    for (int expert = 0; expert < kExperts; ++expert) {
      for (int part = 0; part < 2; ++part) {
        groups[expert].push_back(
            {make_matrix(backend, {.rows = kOutputs, .cols = kInputs, .scheme = kNf4},
                         random_normal(random, kOutputs * kInputs, 0.1F))});
        ExpertLora& lora = factors[part].emplace_back();
        if (expert == part) continue;
        const int rank = 3 + 4 * expert;
        lora = {values(rank, kInputs), values(kOutputs, rank), 0.5F};
        if (expert == 2) lora.a_transposed = backend.transposed_copy(lora.a);
        if (expert == 2) lora.b_transposed = backend.transposed_copy(lora.b);
        results.push_back(lora.a_gradient = values(rank, kInputs));
        results.push_back(lora.b_gradient = values(kOutputs, rank));
      }
    }
    const std::array updates{GroupedLora{factors[0], 0}, GroupedLora{factors[1], kOutputs}};
    const Tensor choices = backend.moe_route(values(tokens, kExperts), {kTopK}, {}).experts;
    const Tensor x = random_tensor(backend, random, tokens * (shares_inputs ? 1 : kTopK), kInputs);
    const Tensor y = backend.grouped_linear(x, choices, groups, {});
    backend.add_grouped_lora(x, choices, updates, y);
    results.push_back(y);
    results.push_back(backend.grouped_linear_backward(values(y.rows(), y.cols()), choices, groups,
                                                      updates, x, x.rows()));
    return joined(results);
  });
}

}  // namespace

void check_experts(Checks& checks) {
  check_routing(checks);
  check_combining(checks);
  check_clamped_swiglu(checks);
  check_grouped_lora(checks, 1, true);
  check_grouped_lora(checks, checks.thorough ? 120 : 6, false);
  if (checks.thorough) check_grouped_lora(checks, 9, true);
}

}  // namespace kbit::conformance
