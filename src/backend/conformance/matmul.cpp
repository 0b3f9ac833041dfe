// Checks of quantization, and of the forward matmuls in every format and arithmetic.
#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/core.h>

#include "backend/conformance/checks.h"

namespace kbit::conformance {
namespace {

struct MatmulSize {
  std::int64_t tokens;
  std::int64_t rows;
  std::int64_t cols;
};

struct MatmulAccuracy {
  /// Whether the arithmetic may round weights or activations more than the reference does.
  bool rounds;
  Limit limit = kFloat32Limit;
  /// A gate multiplies two results, and so adds their errors.
  Limit gated_limit = limit;
};

struct MatmulKind {
  std::string name;
  MatrixFormat format;
  MatmulAccuracy accuracy;
};

void check_quantizer(Checks& checks, Storage storage, int block_size, DType dtype,
                     std::int64_t rows, std::int64_t cols) {
  checks.compare(
      fmt::format("quantize: {}", name_of(storage)), 0, [&](Backend& backend, Random& random) {
        Floats weights = random_normal(random, rows * cols, 0.02F);
        if (cols > 128) {
          // A row of zeros, and a block whose values lie exactly on the thresholds.
          std::fill_n(weights.begin(), cols, 0.0F);
          if (is_four_bit(storage)) {
            std::ranges::copy(quant::code_book(storage).thresholds, &weights[2048]);
            weights[2063] = 1;
          }
        }
        const std::vector<std::byte> bytes = as_elements(weights, dtype);
        MemorySource source({bytes.data(), dtype, rows, cols});
        const auto scales_and_codes = [&](auto matrix) {
          backend.quantize(source, matrix);
          matrix.scales.insert(matrix.scales.end(), matrix.codes.begin(), matrix.codes.end());
          return matrix.scales;
        };
        if (storage == Storage::int8) return scales_and_codes(quant::Int8Matrix());
        return scales_and_codes(quant::FourBitMatrix{.storage = storage, .block_size = block_size});
      });
}

void check_quantizing(Checks& checks) {
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
    for (const MatmulSize size : {MatmulSize{0, 3, 5}, {0, 7, 67}, {0, 65, 130}, {0, 40, 1024}}) {
      for (const auto& [storage, block_size] : {std::pair{Storage::nf4, 64},
                                                {Storage::fp4, 64},
                                                {Storage::fp4, 32},
                                                {Storage::nf4, 4096},
                                                {Storage::int8, 0}}) {
        if (checks.thorough || size.cols == 130)
          check_quantizer(checks, storage, block_size, dtype, size.rows, size.cols);
      }
    }
  }
}

void check_matmul(Checks& checks, const MatmulKind& kind, const MatmulSize& size, bool gated) {
  // A large bias or residual would dilute an error in the matmul.
  constexpr float kAddend = 0.2F;
  // Where both sides round the input, the last bit of a norm could send them different ways.
  const bool sensitive = kind.format.scheme.codes == Codes::llm_int8 ||
                         operand_type(kind.format.compute) != DType::float32;
  const auto name = fmt::format("{}matmul: {}", gated ? "gated " : "", kind.name);
  const Limit& limit = gated ? kind.accuracy.gated_limit : kind.accuracy.limit;
  checks.compare(name, limit, [&](Backend& backend, Random& random) {
    MatrixFormat format = kind.format;
    format.rows = size.rows;
    format.cols = size.cols;
    std::vector<Weights> group;
    for (int i = 0; i < (gated ? 2 : 3); ++i) {
      // The last of three has another size and type, and no bias.
      if (i == 2) format = {.rows = 5, .cols = size.cols, .dtype = DType::bfloat16};
      const float spread = 1 / std::sqrt(static_cast<float>(size.cols));
      group.push_back(
          {make_matrix(backend, format, random_normal(random, format.rows * size.cols, spread)),
           i < 2 ? backend.upload(random_normal(random, format.rows, kAddend)) : Tensor()});
    }
    Floats x = random_normal(random, size.tokens * size.cols);
    for (float& value : x) value *= random.below(100) == 0 ? 30.0F : 1.0F;
    const Norm norm{backend.upload(Floats(size.cols, 0.75F)), 1e-5F};
    const std::int64_t width = gated ? size.rows : 2 * size.rows + 5;
    return backend.download<float>(
        backend.linear(backend.upload(x, size.tokens), group,
                       {.norm = sensitive ? nullptr : &norm,
                        .activation = gated ? Activation::silu : Activation::none,
                        .gated = gated,
                        .residual = random_tensor(backend, random, size.tokens, width, kAddend)}));
  });
}

// Weights and values of full magnitude lose next to nothing in rounding, so one misplaced term
// shows. Where their signs all agree, they drive every integer sum to its bound.
void check_extreme_matmul(Checks& checks, const MatmulKind& kind, const MatmulSize& size,
                          float input = 1e9F) {
  Limit limit{0.02, 0.001, 0.003};
  limit.has_random_errors = false;
  checks.compare(fmt::format("extreme matmul: {}", kind.name), limit,
                 [&](Backend& backend, Random& r) {
                   const auto signs = [&](std::int64_t rows, float magnitude) {
                     Floats values(rows * size.cols, magnitude);
                     for (std::int64_t i = size.cols; i < std::ssize(values); ++i) {
                       if (i < 2 * size.cols || r.below(2) == 0) values[i] = -magnitude;
                     }
                     return values;
                   };
                   MatrixFormat format = kind.format;
                   format.rows = size.rows;
                   format.cols = size.cols;
                   const Weights weights{make_matrix(backend, format, signs(size.rows, 0x1p-30F))};
                   return backend.download<float>(backend.linear(
                       backend.upload(signs(size.tokens, input), size.tokens), {&weights, 1}, {}));
                 });
}

void check_kinds(Checks& checks) {
  const MatmulAccuracy exact{false};
  const MatmulAccuracy quantized{true, {0.055, 0.05, 0.015}, {0.12, 0.08, 0.035}};
  // The reference keeps the head in 16 bits, so this includes the error of quantizing it.
  const MatmulAccuracy rounded_head{true, {0.055, 0.05, 0.03}, {0.12, 0.08, 0.06}};
  const MatmulAccuracy int8{true, {4e-6, 0.005}, {4e-6, 0.008}};
  const MatmulAccuracy float16{true, {4e-6, 0.0015}, {4e-6, 0.004}};
  // Processors differ in how their bfloat16 instructions round a sum.
  const MatmulAccuracy bfloat16{false, {1e-5, 2e-5}};
  const std::vector<MatmulKind> kinds{
      {"nf4, fast", {.scheme = kNf4, .compute = Compute::fast}, quantized},
      {"8-bit head",
       {.dtype = DType::bfloat16, .compute = Compute::fast, .may_quantize = true},
       rounded_head},
      {"fp4, blocks of 32, fast",
       {.scheme = {Codes::fp4, 4, 32}, .compute = Compute::fast},
       quantized},
      {"nf4, blocks of 256, fast",
       {.scheme = {Codes::nf4, 4, 256}, .compute = Compute::fast},
       quantized},
      {"int8", {.scheme = kLlmInt8, .outlier_threshold = 2}, exact},
      {"int8, fast", {.scheme = kLlmInt8, .outlier_threshold = 2, .compute = Compute::fast}, int8},
      {"float16, fast", {.dtype = DType::float16, .compute = Compute::fast}, float16},
      {"fast, in bfloat16",
       {.dtype = DType::bfloat16, .compute = Compute::fast},
       {true, {4e-6, 0.012, 0.015}, {4e-6, 0.025, 0.035}}},
      {"int8, no outliers", {.scheme = kLlmInt8, .outlier_threshold = 0}, exact},
      {"nf4, exact", {.scheme = kNf4}, exact},
      {"fp4, blocks of 32, exact", {.scheme = {Codes::fp4, 4, 32}}, exact},
      {"nf4 in bfloat16", {.scheme = kNf4, .compute = Compute::bfloat16}, bfloat16},
      {"nf4 in float16", {.scheme = kNf4, .compute = Compute::float16}, exact},
      {"float32 in bfloat16", {.dtype = DType::float32, .compute = Compute::bfloat16}, bfloat16},
      {"float32", {.dtype = DType::float32}, exact},
      {"bfloat16", {.dtype = DType::bfloat16}, exact},
      {"float16", {.dtype = DType::float16}, exact}};
  std::vector<NamedScheme> schemes = checkpoint_schemes();
  if (!checks.thorough) schemes.resize(kCommonSchemes);
  std::vector<MatmulSize> sizes{{1, 150, 192}, {8, 33, 128}};
  if (checks.thorough) {
    sizes.insert(sizes.end(), {{1, 31, 2240},
                               {2, 65, 130},
                               {3, 7, 67},
                               {4, 130, 64},
                               {5, 3, 5},
                               {6, 17, 128},
                               {7, 1, 64},
                               {9, 16, 1216},
                               {10, 47, 96},
                               {11, 32, 64},
                               {199, 19, 64}});
  }
  for (const MatmulKind& kind : kinds) {
    if (kind.accuracy.rounds) check_matmul(checks, kind, {20, 40, 64}, true);
    for (const MatmulSize& size : sizes) {
      for (const bool gated : {false, true}) check_matmul(checks, kind, size, gated);
      // The extremes do not fit float16, which LLM.int8 rounds to as well.
      const bool has_range =
          kind.format.may_quantize || (kind.format.is_quantized() && !kind.format.is_llm_int8());
      if (kind.accuracy.rounds && has_range) check_extreme_matmul(checks, kind, size);
    }
    // A CPU's GEMM for prefill, and in several chunks both that and its small-batch GEMM.
    check_matmul(checks, kind, {34, 33, 64}, false);
    if (!checks.thorough) continue;
    for (const MatmulSize size : {MatmulSize{23, 70, 1152}, {35, 70, 1216}})
      check_matmul(checks, kind, size, false);
  }
  for (const auto& [name, scheme] : schemes) {
    const MatmulKind fast{name + ", fast", {.scheme = scheme, .compute = Compute::fast}, quantized};
    check_matmul(checks, fast, {1, 33, 512}, false);
    check_matmul(checks, fast, {9, 40, 256}, true);
    check_matmul(checks, fast, {8, 17, 64}, false);
    if (!checks.thorough) continue;
    for (const MatmulSize size : {MatmulSize{3, 17, 96}, {26, 70, 768}, {37, 40, 256}, {2, 9, 67}})
      check_matmul(checks, fast, size, false);
    // A GPU rounds these weights to bfloat16, so the inputs are exact in it.
    check_extreme_matmul(checks, fast, {4, 17, 256}, 0x1p30F);
    for (const std::int64_t tokens : {1, 7})
      check_matmul(checks, {name + ", exact", {.scheme = scheme}, exact}, {tokens, 17, 256}, false);
  }
}

Weights biased_weights(Backend& backend, Random& random, std::int64_t rows, std::int64_t cols,
                       Compute compute = Compute::float32) {
  return {make_matrix(backend, {.rows = rows, .cols = cols, .scheme = kNf4, .compute = compute},
                      random_normal(random, rows * cols, 0.3F)),
          backend.upload(random_normal(random, rows)), backend.upload(random_normal(random, rows))};
}

void check_epilogues(Checks& checks) {
  for (const LinearOptions& options : {LinearOptions{.activation = Activation::gelu},
                                       {.activation = Activation::gelu, .gated = true},
                                       {.softcap = 2},
                                       {.softcap = 50}}) {
    checks.compare("epilogue", kFloat32Limit, [&](Backend& backend, Random& random) {
      const std::array group{biased_weights(backend, random, 21, 64),
                             biased_weights(backend, random, 21, 64)};
      const int tokens = options.softcap == 2 ? 3 : 9;
      return backend.download<float>(
          backend.linear(random_tensor(backend, random, tokens, 64), group, options));
    });
  }
}

// A back end may replay a step that it has seen before, as CUDA graphs do.
void check_repeated_steps(Checks& checks) {
  checks.compare("matmuls in repeated steps", {0.11, 0.07, 0.02},
                 [&](Backend& backend, Random& random) {
                   const Weights weights = biased_weights(backend, random, 64, 64, Compute::fast);
                   const Tensor x = backend.allocate(DType::float32, 1, 64);
                   Floats results;
                   for (int step = 0; step < 4; ++step) {
                     backend.begin_step();
                     backend.write(x, random_normal(random, 64).data());
                     const Floats y = backend.download<float>(
                         backend.linear(backend.linear(x, {&weights, 1}, {}), {&weights, 1}, {}));
                     results.insert(results.end(), y.begin(), y.end());
                   }
                   return results;
                 });
}

void check_moe(Checks& checks, Compute compute) {
  const bool fast = compute == Compute::fast;
  constexpr int kExperts = 5;
  constexpr int kTopK = 3;
  for (const int tokens : {1, 2, checks.thorough ? 70 : 14}) {
    checks.compare(
        fast ? "MoE: fast" : "MoE: exact", fast ? Limit{0.15, 0.1, 0.07} : Limit{5e-6, 3e-5},
        [&](Backend& backend, Random& random) {
          const auto expert = [&](std::int64_t rows, std::int64_t cols) {
            return biased_weights(backend, random, rows, cols, compute);
          };
          std::vector<std::vector<Weights>> gate_up;
          std::vector<std::vector<Weights>> down;
          for (int i = 0; i < kExperts; ++i) {
            gate_up.push_back({expert(32, 64), expert(32, 64)});
            down.push_back({expert(64, 32)});
          }
          Floats logits = random_normal(random, tokens * kExperts);
          logits[1] = logits[3];
          const auto [experts, routing_weights] = backend.moe_route(
              backend.upload(logits, tokens), {.top_k = kTopK, .renormalize = tokens == 2}, {});
          const Tensor x = backend.upload(random_normal(random, tokens * 64), tokens);
          const Tensor hidden = backend.grouped_linear(
              x, experts, gate_up, {.activation = Activation::silu, .gated = true});
          const Tensor y = backend.grouped_linear(hidden, experts, down, {});
          return backend.download<float>(
              backend.moe_combine(y, routing_weights, tokens > 1 ? x : Tensor()));
        });
  }
}

}  // namespace

void check_matmuls(Checks& checks) {
  check_quantizing(checks);
  check_kinds(checks);
  check_epilogues(checks);
  check_repeated_steps(checks);
  for (const Compute compute : {Compute::float32, Compute::fast}) check_moe(checks, compute);
}

}  // namespace kbit::conformance
