// Checks of groups whose members are all quantized, in one scheme or in several, as in GGUF's mixes
// and in GPTQ with desc_act.
#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/conformance/checks.h"

namespace kbit::conformance {
namespace {

/// The names of the members' schemes, from checkpoint_schemes.
using SchemeMix = std::vector<std::string_view>;

constexpr std::string_view kActOrder = "GPTQ with desc_act";
const Limit kMixLimit{0.055, 0.05, 0.015};
/// A gate multiplies two results, and so adds their errors.
const Limit kGatedMixLimit{0.12, 0.08, 0.035};

std::vector<Weights> mixed_group(Backend& backend, Random& random, const SchemeMix& mix,
                                 std::int64_t rows, std::int64_t cols, Compute compute) {
  const float spread = 1 / std::sqrt(static_cast<float>(cols));
  std::vector<Weights> group;
  Floats values;
  for (size_t i = 0; i < mix.size(); ++i) {
    const Floats previous = std::exchange(values, random_normal(random, rows * cols, spread));
    // The first row decides the column order, which the first two of three members share.
    if (i == 1 && mix.size() == 3) std::copy_n(previous.begin(), cols, values.begin());
    const QuantScheme scheme = checkpoint_scheme(mix[i]);
    const MatrixFormat format{.rows = rows, .cols = cols, .scheme = scheme, .compute = compute};
    group.push_back(
        {make_matrix(backend, format, values), random_tensor(backend, random, 1, rows, 0.2F)});
  }
  return group;
}

/// Two members are a gate and an up projection.
LinearOptions options_for(const SchemeMix& mix) {
  if (mix.size() != 2) return {};
  return {.activation = Activation::silu, .gated = true};
}

void check_mixed_matmul(Checks& checks, const SchemeMix& mix, int tokens, int cols) {
  constexpr int kRows = 37;
  const bool gated = options_for(mix).gated;
  checks.compare(gated ? "gated matmul: mixed schemes" : "matmul: mixed schemes",
                 gated ? kGatedMixLimit : kMixLimit, [&](Backend& backend, Random& random) {
                   const auto group = mixed_group(backend, random, mix, kRows, cols, Compute::fast);
                   const Tensor x = random_tensor(backend, random, tokens, cols);
                   LinearOptions options = options_for(mix);
                   const std::int64_t width = gated ? kRows : kRows * std::ssize(mix);
                   options.residual = random_tensor(backend, random, tokens, width, 0.2F);
                   return backend.download<float>(backend.linear(x, group, options));
                 });
}

void check_mixed_backward(Checks& checks, const SchemeMix& mix) {
  constexpr int kTokens = 5;
  constexpr int kRows = 21;
  checks.compare("backward matmul: mixed schemes", {0.065, 0.045, 0.02},
                 [&](Backend& backend, Random& random) {
                   const auto group = mixed_group(backend, random, mix, kRows, 256, Compute::fast);
                   const Tensor dy = random_tensor(backend, random, kTokens, kRows * mix.size());
                   const Tensor dx = backend.temporary(DType::float32, kTokens, 256);
                   backend.linear_backward(dy, group, dx, Into::replace);
                   return backend.download<float>(dx);
                 });
}

/// The experts take their schemes from `mixes` in turn.
void check_mixed_experts(Checks& checks, const std::vector<SchemeMix>& mixes, int tokens,
                         Compute compute) {
  constexpr int kExperts = 3;
  constexpr int kCols = 256;
  const bool fast = compute == Compute::fast;
  checks.compare(fast ? "MoE: mixed schemes, fast" : "MoE: mixed schemes, exact",
                 fast ? kGatedMixLimit : Limit{5e-6, 3e-5}, [&](Backend& backend, Random& random) {
                   std::vector<std::vector<Weights>> groups(kExperts);
                   for (size_t i = 0; i < groups.size(); ++i)
                     groups[i] =
                         mixed_group(backend, random, mixes[i % mixes.size()], 24, kCols, compute);
                   const Tensor logits = random_tensor(backend, random, tokens, kExperts);
                   const Tensor choices = backend.moe_route(logits, {.top_k = 2}, {}).experts;
                   const Tensor x = random_tensor(backend, random, tokens, kCols);
                   return backend.download<float>(
                       backend.grouped_linear(x, choices, groups, options_for(mixes[0])));
                 });
}

}  // namespace

void check_mixed_schemes(Checks& checks) {
  check_mixed_matmul(checks, {"Q4_K", "Q4_K", "Q6_K"}, 3, 256);
  if (!checks.thorough) return;
  for (const SchemeMix& mix : {SchemeMix{"Q4_K", "W4A16", "Q6_K"},
                               {"Q5_0", "Q8_0", "FP8"},
                               {"IQ4_XS", "NVFP4", "MXFP4"},
                               {kActOrder, kActOrder, kActOrder},
                               {"Q2_K", "AWQ"},
                               {"Q3_K", "Q5_K"},
                               {kActOrder, kActOrder}}) {
    for (const int tokens : {1, 35, 97}) check_mixed_matmul(checks, mix, tokens, 256);
    check_mixed_matmul(checks, mix, 2, 136);
    check_mixed_backward(checks, mix);
  }
  // In rows this long, each warp of a GPU's GEMV takes several tiles.
  for (const NamedScheme& named : checkpoint_schemes())
    check_mixed_matmul(checks, {named.name}, 2, 1792);
  for (const std::vector<SchemeMix>& mixes : {std::vector<SchemeMix>{{"MXFP4", "MXFP4"}},
                                              {{"FP8"}},
                                              {{"Q4_K", "Q6_K"}},
                                              {{kActOrder, kActOrder}},
                                              {{"Q4_K", "Q8_0"}, {kActOrder, "AWQ"}}}) {
    for (const int tokens : {1, 20}) check_mixed_experts(checks, mixes, tokens, Compute::fast);
    check_mixed_experts(checks, mixes, 2, Compute::float32);
  }
}

}  // namespace kbit::conformance
