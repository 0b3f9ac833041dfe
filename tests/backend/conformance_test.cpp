#include "backend/conformance.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "backend/conformance/checks.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "backend/cpu/self_check.h"
#include "support/support.h"

namespace kbit {
namespace {

class Isas : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(, Isas, testing::ValuesIn(cpu::available_isas()), [](const auto& test) {
  std::string name = test.param;
  std::ranges::replace(name, '-', '_');
  return name;
});

/// An LM head that fast arithmetic quantizes to 8 bits.
LmHead bfloat16_head(Backend& backend, std::int64_t vocabulary, const std::vector<float>& weights) {
  return {{conformance::make_matrix(backend,
                                    {.rows = vocabulary,
                                     .cols = std::ssize(weights) / vocabulary,
                                     .dtype = DType::bfloat16,
                                     .compute = Compute::fast,
                                     .may_quantize = true},
                                    weights)}};
}

TEST_P(Isas, ConformToTheReferenceAndEqualTheirEmulations) {
  cpu::CpuBackend backend(GetParam(), 3);
  const ConformanceReport report = check_conformance(backend, Effort::thorough);
  EXPECT_GE(report.checks.size(), 20);
  for (const KernelCheck& check : report.checks) {
    EXPECT_TRUE(check.ok) << check.kernel << ": " << check.error << " > " << check.limit;
  }
  if (cpu::is_emulation(GetParam())) return;
  cpu::CpuBackend emulation(cpu::emulation_of(GetParam()), 1);
  EXPECT_EQ(check_conformance(emulation, Effort::thorough).digest, report.digest);
}

TEST_P(Isas, KeepZerosAndDoNotHideValuesThatAreNotFinite) {
  cpu::CpuBackend backend(GetParam(), 1);
  const std::vector<float> ones(64, 1);
  MemorySource source({reinterpret_cast<const std::byte*>(ones.data()), DType::float32, 1, 64});
  quant::FourBitMatrix codes;
  backend.quantize(source, codes);
  const Weights weights{
      backend.pack({.rows = 1, .cols = 64, .scheme = conformance::kNf4, .compute = Compute::fast},
                   quant::FourBitSource(codes))};

  std::vector<float> x(size_t{4} * 64);
  x[64] = NAN;
  x[128] = HUGE_VALF;
  x[192] = 1e-44F;
  const auto y = backend.download<float>(backend.linear(backend.upload(x, 4), {&weights, 1}, {}));
  EXPECT_EQ(y[0], 0);
  EXPECT_FALSE(std::isfinite(y[1]));
  EXPECT_FALSE(std::isfinite(y[2]));
  EXPECT_NEAR(y[3], 0, 1e-36);
}

// The K-blocks have one block, several that are transformed apart, and all four. The special values
// are in the last row.
TEST_P(Isas, BackwardMatmulsKeepZerosAndDoNotHideValuesThatAreNotFinite) {
  constexpr std::int64_t kCols = 64;
  cpu::CpuBackend backend(GetParam(), 1);
  for (const std::int64_t rows : {1, 130, 256}) {
    SCOPED_TRACE(rows);
    const Weights weights{conformance::make_matrix(
        backend,
        {.rows = rows, .cols = kCols, .scheme = conformance::kNf4, .compute = Compute::fast},
        std::vector<float>(rows * kCols, 1))};
    std::vector<float> dy(4 * rows);
    dy[2 * rows - 1] = NAN;
    dy[3 * rows - 1] = HUGE_VALF;
    dy[4 * rows - 1] = 1e-44F;
    const Tensor dx = backend.temporary(DType::float32, 4, kCols);
    backend.linear_backward(backend.upload(dy, 4), {&weights, 1}, dx, Into::replace);
    for (int col = 0; col < kCols; ++col) {
      EXPECT_EQ(dx.data<float>(0)[col], 0);
      EXPECT_FALSE(std::isfinite(dx.data<float>(1)[col]));
      EXPECT_FALSE(std::isfinite(dx.data<float>(2)[col]));
      EXPECT_NEAR(dx.data<float>(3)[col], 0, 1e-36);
    }
  }
}

// As at an LM head: one large gradient cancels many small ones, on weights that share a mean.
// Rounding the small ones to zero would leave that mean in the result.
TEST_P(Isas, BackwardMatmulsKeepSmallGradientsBesideALargeOne) {
  constexpr int kRows = 256;
  constexpr int kCols = 64;
  cpu::CpuBackend backend(GetParam(), 1);
  const Weights weights{conformance::make_matrix(
      backend,
      {.rows = kRows, .cols = kCols, .scheme = conformance::kLlmInt8, .compute = Compute::fast},
      std::vector<float>(size_t{kRows} * kCols, 1))};
  std::vector<float> dy(kRows, 1.0F / kRows);
  dy[100] -= 1;
  const Tensor dx = backend.temporary(DType::float32, 1, kCols);
  backend.linear_backward(backend.upload(dy, 1), {&weights, 1}, dx, Into::replace);
  for (const float value : backend.download<float>(dx)) EXPECT_NEAR(value, 0, 0.1);
}

// There are more outlier columns than a GEMM caches dequantized, and some collide in that cache.
TEST_P(Isas, OutliersGiveTheSameBitsInABatchAsAlone) {
  constexpr std::int64_t kTokens = cpu::kSmallBatch + 2;
  constexpr std::int64_t kCols = 768;
  cpu::CpuBackend backend(GetParam(), 1);
  Random random(1);
  std::vector<float> values = conformance::random_normal(random, kTokens * kCols);
  for (std::int64_t t = 0; t < kTokens; ++t) {
    for (const std::int64_t col : {0L, 512L, 100 + t, 200 + 2 * t, 201 + 2 * t})
      values[t * kCols + col] += 40;
  }
  const Tensor x = backend.upload(values, kTokens);
  std::vector<QuantScheme> schemes{conformance::kNf4, conformance::kLlmInt8, {}};
  for (const conformance::NamedScheme& named : conformance::checkpoint_schemes())
    schemes.push_back(named.scheme);
  for (const QuantScheme& scheme : schemes) {
    // With many rows, the outliers of several panels are added at once.
    const std::int64_t rows = &scheme - schemes.data() < 4 ? 790 : 20;
    const Weights weights{
        conformance::make_matrix(backend,
                                 {.rows = rows,
                                  .cols = kCols,
                                  .dtype = DType::bfloat16,
                                  .scheme = scheme,
                                  .compute = Compute::fast,
                                  .may_quantize = true},
                                 conformance::random_normal(random, rows * kCols))};
    const Tensor together = backend.linear(x, {&weights, 1}, {});
    for (const std::int64_t few : {5, 14}) {
      ASSERT_EQ(backend.download<float>(backend.linear(x.slice(0, few), {&weights, 1}, {})),
                backend.download<float>(together.slice(0, few)));
    }
    for (std::int64_t t = 0; t < kTokens; ++t) {
      ASSERT_EQ(backend.download<float>(backend.linear(x.slice(t, 1), {&weights, 1}, {})),
                backend.download<float>(together.slice(t, 1)))
          << "token " << t;
    }
  }
}

// One thread takes a KV head's query heads together, and three divide them.
TEST(BackwardAttention, GivesTheSameBitsHoweverThreadsDivideTheHeads) {
  constexpr AttentionShape kShape{.heads = 9, .kv_heads = 3, .head_dim = 16};
  const std::vector<SequenceRows> sequences{{0, 5, 0}, {5, 40, 0}};
  const auto differentiate = [&](int threads, bool is_exact) {
    cpu::CpuBackend backend(cpu::available_isas().front(), threads);
    Random random(4);
    const BatchLayout layout{.sequences = backend.allocate(DType::int32, 2, 3)};
    backend.write(layout.sequences, sequences.data());
    const Tensor qkv = conformance::random_tensor(backend, random, 45, kShape.qkv_width());
    const Tensor dy = conformance::random_tensor(backend, random, 45, kShape.query_width());
    return backend.download<float>(
        backend.attention_backward(is_exact ? qkv : backend.compress(qkv, DType::float16), kShape,
                                   layout, {.scale = 0.25F}, dy));
  };
  for (const bool is_exact : {true, false})
    EXPECT_TRUE(differentiate(1, is_exact) == differentiate(3, is_exact)) << is_exact;
}

TEST(BackwardMatmuls, GiveTheSameBitsHoweverThreadsCutThem) {
  constexpr std::int64_t kTokens = 200;
  constexpr std::int64_t kRows = 70;
  for (const std::int64_t cols : {32, 160, 192, 288, 576, 960}) {
    const auto multiply = [&](int threads) {
      cpu::CpuBackend backend(cpu::available_isas().front(), threads);
      Random random(2);
      const Weights weights{conformance::make_matrix(
          backend,
          {.rows = kRows, .cols = cols, .scheme = conformance::kNf4, .compute = Compute::fast},
          conformance::random_normal(random, kRows * cols))};
      const Tensor dx = conformance::random_tensor(backend, random, kTokens, cols);
      backend.linear_backward(conformance::random_tensor(backend, random, kTokens, kRows),
                              {&weights, 1}, dx, Into::add);
      return backend.download<float>(dx);
    };
    const std::vector<float> expected = multiply(1);
    for (const int threads : {2, 7}) EXPECT_TRUE(multiply(threads) == expected) << cols;
  }
}

// Both make the same logits, so only the rounding of their gradient differs.
TEST_P(Isas, TheFusedLossEqualsItsSteps) {
  constexpr std::int64_t kCols = 64;
  constexpr int kVocabulary = 800;
  const int tokens = cpu::is_emulation(GetParam()) ? 8 : 200;
  cpu::CpuBackend backend(GetParam(), 2);
  Random random(3);
  const std::vector<float> rows = conformance::random_normal(random, kVocabulary * kCols, 0.2F);
  const LmHead head = bfloat16_head(backend, kVocabulary, rows);
  ASSERT_TRUE(backend.fuses_loss(head));
  EXPECT_FALSE(backend.fuses_loss({head.weights, 30}));

  // Token 0 is not a number, 1 is sure and right, and 2 is wrong by far more than exp can span.
  std::vector<float> values = conformance::random_normal(random, tokens * kCols);
  std::vector<TokenId> targets(tokens);
  for (int t = 0; t < tokens; ++t) targets[t] = t * (kVocabulary - 1) / (tokens - 1);
  values[5] = NAN;
  for (int i = 0; i < kCols; ++i) {
    values[kCols + i] = 4 * rows[targets[1] * kCols + i];
    values[2 * kCols + i] = 100 * rows[700 * kCols + i];
  }
  const Tensor x = backend.upload(values, tokens);
  const Tensor ids = backend.upload(targets);
  const Tensor losses = backend.allocate(DType::float32, tokens, 2);
  const Tensor dx = backend.allocate(DType::float32, tokens, kCols);
  backend.Backend::head_loss(x, head, ids, losses, 0.5F, dx);
  const auto step_losses = backend.download<float>(losses);
  const auto step_dx = backend.download<float>(dx);
  backend.head_loss(x, head, ids, losses, 0.5F, dx);

  EXPECT_TRUE(std::isnan(*losses.data<float>(0)));
  EXPECT_TRUE(std::isnan(*dx.data<float>(0)));
  EXPECT_EQ(losses.data<float>(1)[1], 1);
  EXPECT_GT(*losses.data<float>(2), 150);
  for (std::int64_t t = 1; t < tokens; ++t) {
    EXPECT_NEAR(*losses.data<float>(t), step_losses[2 * t], 1e-5 * (1 + step_losses[2 * t]));
    EXPECT_EQ(losses.data<float>(t)[1], step_losses[2 * t + 1]);
    for (std::int64_t i = 0; i < kCols; ++i)
      ASSERT_NEAR(dx.data<float>(t)[i], step_dx[t * kCols + i], 2e-3) << "token " << t;
  }
}

TEST_P(Isas, TokenAccuracyGivesATieToTheLowestId) {
  constexpr std::int64_t kCols = 64;
  constexpr int kVocabulary = 800;
  // These rows of the head are equal: two in one K-block, and one in a later K-block.
  const std::vector<TokenId> tied{300, 310, 700};
  std::vector<float> rows(kVocabulary * kCols);
  for (const TokenId id : tied) rows[id * kCols] = 1;
  cpu::CpuBackend backend(GetParam(), 2);
  const LmHead head = bfloat16_head(backend, kVocabulary, rows);
  const Tensor x = backend.upload(std::vector<float>(3 * kCols, 1), 3);
  const Tensor ids = backend.upload(tied);
  const Tensor losses = backend.allocate(DType::float32, 3, 2);
  const Tensor dx = backend.allocate(DType::float32, 3, kCols);
  const auto hits = [&] {
    const auto pairs = backend.download<float>(losses);
    return std::vector{pairs[1], pairs[3], pairs[5]};
  };
  backend.Backend::head_loss(x, head, ids, losses, 1, dx);
  EXPECT_EQ(hits(), (std::vector<float>{1, 0, 0}));
  backend.head_loss(x, head, ids, losses, 1, dx);
  EXPECT_EQ(hits(), (std::vector<float>{1, 0, 0}));
}

// The fused backward step rounds gradients, which a matrix that is held as floats must not get.
TEST(Adapters, AreFusedOnlyWithMatricesHeldAsIntegers) {
  cpu::CpuBackend backend(cpu::available_isas().front(), 1);
  for (const int cols : {96, 80}) {
    const Weights weights{conformance::make_matrix(
        backend, {.rows = 8, .cols = cols, .scheme = conformance::kNf4, .compute = Compute::fast},
        std::vector<float>(size_t{8} * cols, 1))};
    EXPECT_EQ(backend.fuses_lora({&weights, 1}, 16, false), cols == 96);
  }
}

// The suite is only worth something if it can fail.
TEST(Conformance, NoticesOneMisplacedWeight) {
  static cpu::Kernels faulty = cpu::kernels_for(cpu::available_isas().front());
  static const auto kPrepare = faulty.prepare;
  faulty.prepare = [](float* x, std::int64_t count, const cpu::Activations& input,
                      std::int64_t token) {
    if (count > 40) x[40] = x[39];
    kPrepare(x, count, input, token);
  };
  cpu::CpuBackend backend(cpu::available_isas().front(), faulty, 1);
  for (const KernelCheck& check : check_conformance(backend, Effort::quick).checks) {
    // One term hardly moves the slope, and can hide in what a loose limit allows for rounding.
    if (check.kernel.ends_with(": bias") || check.limit > 0.05) continue;
    // The integer backward GEMM quantizes its input by itself.
    const bool is_integer_backward = check.kernel.starts_with("backward matmul") &&
                                     check.kernel.ends_with("fast") &&
                                     !check.kernel.ends_with("float16, fast");
    const bool prepares_input =
        check.kernel == "epilogue" || check.kernel == "MoE: exact" ||
        check.kernel == "MoE: LoRA and backward" || check.kernel.starts_with("multi-LoRA") ||
        check.kernel.starts_with("LM head and loss") ||
        (check.kernel.find("matmul") != std::string::npos && !is_integer_backward);
    EXPECT_EQ(check.ok, !prepares_input) << check.kernel;
  }
}

// Quantization errors are larger than 1%, so there only the bias shows such an error.
TEST(Conformance, NoticesAScaleErrorOfOnePercent) {
  static const cpu::Kernels kSound = cpu::kernels_for(cpu::available_isas().front());
  static float factor = 1;
  cpu::Kernels faulty = kSound;
  faulty.matmul_bf16 = nullptr;
  faulty.matmul = [](const cpu::MatmulArgs& part) {
    kSound.matmul(part);
    for (int i = 0; i < part.tokens * part.panels * kSound.panel_rows; ++i) part.out[i] *= factor;
  };
  faulty.gemm_backward = [](const cpu::BackwardGemmArgs& part) {
    std::vector<cpu::GradientTile> tiles(part.tiles, part.tiles + part.tile_count);
    for (cpu::GradientTile& tile : tiles) {
      for (float& scale : tile.scales) scale *= factor;
    }
    cpu::BackwardGemmArgs scaled = part;
    scaled.tiles = tiles.data();
    kSound.gemm_backward(scaled);
  };
  cpu::CpuBackend backend(cpu::available_isas().front(), faulty, 1);
  for (const float scale : {1.05F, 1.01F, 0.99F}) {
    factor = scale;
    std::map<std::string, bool> passes;
    for (const KernelCheck& check : check_conformance(backend, Effort::quick).checks) {
      const std::string kernel = check.kernel.substr(0, check.kernel.find(": bias"));
      if (kernel.find("matmul: ") != std::string::npos && !kernel.starts_with("extreme"))
        passes.try_emplace(kernel, true).first->second &= check.ok;
    }
    EXPECT_GE(passes.size(), 30);
    for (const auto& [kernel, ok] : passes) EXPECT_FALSE(ok) << kernel << " at " << scale;
  }
}

TEST(SelfCheck, PassesAmxAndNoticesAFaultInIt) {
  const cpu::Kernels emulation = cpu::kernels_for("avx512-vnni-twin");
  static const cpu::Kernels kSound = cpu::kernels_for("amx-twin");
  EXPECT_TRUE(cpu::multiply_alike(kSound, emulation));
  cpu::Kernels faulty = kSound;
  faulty.matmul = [](const cpu::MatmulArgs& product) {
    kSound.matmul(product);
    if (product.tokens >= 12) product.out[3] *= 1.001F;
  };
  EXPECT_FALSE(cpu::multiply_alike(faulty, emulation));
}

TEST(Conformance, AnUnknownIsaListsTheKnownOnes) {
  const test::ScopedVariable isa("KBIT_ISA", "mmx");
  EXPECT_THAT(test::error_of([] { cpu::choose_isa(); }),
              testing::AllOf(testing::HasSubstr("mmx"), testing::HasSubstr("avx2-twin")));
}

}  // namespace
}  // namespace kbit
