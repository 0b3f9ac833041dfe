#include "backend/cpu/self_check.h"

#include "backend/conformance/checks.h"
#include "backend/cpu/cpu_backend.h"

namespace kbit::cpu {
namespace {

std::vector<float> sample_matmuls(const Kernels& kernels) {
  // More than one block of a K-block.
  constexpr std::int64_t kRows = 96;
  CpuBackend backend("", kernels, 1);
  Random random(0);
  std::vector<float> results;
  const std::vector<QuantScheme> schemes{conformance::kNf4, conformance::kLlmInt8, QuantScheme{},
                                         conformance::checkpoint_scheme("Q4_K"),
                                         conformance::checkpoint_scheme("Q6_K")};
  for (const QuantScheme& scheme : schemes) {
    // A super-block, or more than one chunk of a panel.
    const std::int64_t cols = scheme.has_super_blocks ? kSuperBlock : 1088;
    const Weights weights{
        conformance::make_matrix(backend,
                                 {.rows = kRows,
                                  .cols = cols,
                                  .dtype = DType::bfloat16,
                                  .scheme = scheme,
                                  .compute = Compute::fast,
                                  .may_quantize = true},
                                 conformance::random_normal(random, kRows * cols))};
    // Emulation is slow, so only one integer scheme goes beyond the small-batch GEMM.
    const int most_tokens = scheme == conformance::kNf4 ? kSmallBatch + 1 : 15;
    for (const int tokens : {1, 3, most_tokens}) {
      const Tensor x = conformance::random_tensor(backend, random, tokens, cols);
      const Tensor y = backend.linear(x, {&weights, 1}, {.activation = Activation::silu});
      backend.linear_backward(y, {&weights, 1}, x, Into::replace);
      for (const Tensor& result : {y, x})
        results.insert(results.end(), result.data<float>(), result.data<float>(tokens));
    }
  }
  return results;
}

}  // namespace

bool multiply_alike(const Kernels& first, const Kernels& second) {
  return sample_matmuls(first) == sample_matmuls(second);
}

}  // namespace kbit::cpu
