#include "backend/conformance.h"

#include <algorithm>
#include <cmath>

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

TEST_P(Isas, ConformToTheReferenceAndEqualTheirTwins) {
  cpu::CpuBackend backend(GetParam(), 3);
  const ConformanceReport report = check_conformance(backend, Effort::thorough);
  EXPECT_GE(report.checks.size(), 20);
  for (const KernelCheck& check : report.checks) {
    EXPECT_TRUE(check.ok) << check.kernel << ": " << check.error << " > " << check.limit;
  }
  if (cpu::is_twin(GetParam())) return;
  cpu::CpuBackend twin(cpu::twin_of(GetParam()), 1);
  EXPECT_EQ(check_conformance(twin, Effort::thorough).digest, report.digest);
}

TEST_P(Isas, KeepZerosAndDoNotHideValuesThatAreNotFinite) {
  cpu::CpuBackend backend(GetParam(), 1);
  const std::vector<float> ones(64, 1);
  MemorySource source({reinterpret_cast<const std::byte*>(ones.data()), DType::float32, 1, 64});
  quant::FourBitMatrix codes;
  backend.quantize(source, codes);
  const Weights weights{backend.pack(
      {.rows = 1, .cols = 64, .storage = Storage::nf4, .compute = Compute::fast}, codes, 0)};

  std::vector<float> x(size_t{4} * 64);
  x[64] = NAN;
  x[128] = HUGE_VALF;
  x[192] = 1e-44F;
  const auto y = backend.download<float>(backend.linear(backend.upload(x, 4), {&weights, 1}, {}));
  EXPECT_EQ(y[0], 0);
  EXPECT_FALSE(std::isfinite(y[1]));
  EXPECT_FALSE(std::isfinite(y[2]));
  EXPECT_NEAR(y[3], 0, 1e-36);

  const Tensor dx = backend.upload(x, 4);
  backend.linear_backward(backend.upload(std::vector<float>{0, NAN, HUGE_VALF, 1e-44F}, 4),
                          {&weights, 1}, dx, Into::replace);
  for (int col = 0; col < 64; ++col) {
    EXPECT_EQ(dx.data<float>(0)[col], 0);
    EXPECT_FALSE(std::isfinite(dx.data<float>(1)[col]));
    EXPECT_FALSE(std::isfinite(dx.data<float>(2)[col]));
    EXPECT_NEAR(dx.data<float>(3)[col], 0, 1e-36);
  }
}

// As at a head: one large gradient cancels many small ones, on weights that share a mean. Rounding
// the small ones to zero would leave that mean in the result.
TEST_P(Isas, BackwardProductsKeepSmallGradientsBesideALargeOne) {
  constexpr int kRows = 256;
  constexpr int kCols = 64;
  cpu::CpuBackend backend(GetParam(), 1);
  const Weights weights{conformance::make_matrix(
      backend, {.rows = kRows, .cols = kCols, .storage = Storage::int8, .compute = Compute::fast},
      std::vector<float>(size_t{kRows} * kCols, 1))};
  std::vector<float> dy(kRows, 1.0F / kRows);
  dy[100] -= 1;
  const Tensor dx = backend.temporary(DType::float32, 1, kCols);
  backend.linear_backward(backend.upload(dy, 1), {&weights, 1}, dx, Into::replace);
  for (const float value : backend.download<float>(dx)) EXPECT_NEAR(value, 0, 0.1);
}

// The fused backward step rounds gradients, which a matrix that is held as floats must not get.
TEST(Adapters, AreFusedOnlyWithMatricesHeldAsIntegers) {
  cpu::CpuBackend backend(cpu::available_isas().front(), 1);
  for (const int cols : {96, 80}) {
    const Weights weights{conformance::make_matrix(
        backend, {.rows = 8, .cols = cols, .storage = Storage::nf4, .compute = Compute::fast},
        std::vector<float>(size_t{8} * cols, 1))};
    EXPECT_EQ(backend.fuses_adapters({&weights, 1}, 16, false), cols == 96);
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
  cpu::CpuBackend backend("faulty", faulty, 1);
  for (const KernelCheck& check : check_conformance(backend, Effort::quick).checks) {
    // One term can hide in what these allow for rounding.
    if (check.limit > 0.05) continue;
    const bool prepares_input =
        check.kernel == "epilogue" || check.kernel == "experts" ||
        check.kernel == "several adapters" ||
        (check.kernel.find("product") != std::string::npos && check.kernel != "adapter product");
    EXPECT_EQ(check.ok, !prepares_input) << check.kernel;
  }
}

TEST(SelfCheck, PassesTheMatrixUnitAndNoticesAFaultInIt) {
  const cpu::Kernels twin = cpu::kernels_for("avx512-vnni-twin");
  static const cpu::Kernels kSound = cpu::kernels_for("amx-twin");
  EXPECT_TRUE(cpu::multiply_alike(kSound, twin));
  cpu::Kernels faulty = kSound;
  faulty.multiply = [](const cpu::Product& product) {
    kSound.multiply(product);
    if (product.tokens >= 12) product.out[3] *= 1.001F;
  };
  EXPECT_FALSE(cpu::multiply_alike(faulty, twin));
}

TEST(Conformance, AnUnknownIsaListsTheKnownOnes) {
  const test::ScopedVariable isa("KBIT_ISA", "mmx");
  EXPECT_THAT(test::error_of([] { cpu::choose_isa(); }),
              testing::AllOf(testing::HasSubstr("mmx"), testing::HasSubstr("avx2-twin")));
}

}  // namespace
}  // namespace kbit
