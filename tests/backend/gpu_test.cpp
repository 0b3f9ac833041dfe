#include "backend/gpu.h"

#include <array>
#include <cmath>
#include <cstring>
#include <thread>

#include "backend/conformance.h"
#include "backend/conformance/checks.h"
#include "backend/cuda/modules.h"
#include "backend/cuda/padding.h"
#include "base/os/modules.h"
#include "dist/nccl_group.h"

namespace kbit {
namespace {

using Gpu = test::OnGpu;
using EmulatedGpu = test::OnEmulatedGpu;
using testing::AllOf, testing::HasSubstr;

void expect_conformance(Effort effort, cuda::Pooling pooling) {
  cuda::CudaBackend gpu(0, 1, pooling);
  const ConformanceReport report = check_conformance(gpu, effort);
  EXPECT_GE(report.checks.size(), 20);
  for (const KernelCheck& check : report.checks)
    EXPECT_TRUE(check.ok) << check.kernel << ": " << check.error << " > " << check.limit;
}

TEST(KernelArguments, LoseTheirPaddingAndKeepTheirMembers) {
  struct Element {
    const float* pointer;
    bool flag;
  };
  struct Base {
    bool flag;
    float value;
  };
  struct Arguments : Base {
    std::int16_t counts[3];
    Element elements[2];
  };
  std::array<char, sizeof(Arguments)> bytes{};
  bytes.fill(1);
  Arguments arguments{};
  std::memcpy(&arguments, bytes.data(), bytes.size());
  cuda::clear_padding(arguments);
  std::memcpy(bytes.data(), &arguments, bytes.size());
  std::string kept;
  for (const char byte : bytes) kept += byte != 0 ? 'x' : '.';
  EXPECT_EQ(kept, "x...xxxxxxxxxx..xxxxxxxxx.......xxxxxxxxx.......");
}

TEST_F(Gpu, ConformsToTheReference) {
  const test::ScopedVariable order("KBIT_EMULATED_ORDER", "random");
  expect_conformance(Effort::thorough, cuda::Pooling::off);
}

TEST_F(Gpu, GivesTheSameBitsEveryTimeAndInAnyOrderOfThreads) {
  const auto digest = [](const char* name) {
    const test::ScopedVariable order("KBIT_EMULATED_ORDER", name);
    cuda::CudaBackend gpu(0, 1);
    return check_conformance(gpu, Effort::quick).digest;
  };
  EXPECT_EQ(digest("forward"), digest("reverse"));
}

// The emulated card of capability 9.0 runs the kernels of sm_90a.
TEST_F(EmulatedGpu, ConformsWithoutWarpgroupMmas) {
  const test::ScopedVariable capability("KBIT_EMULATED_CAPABILITY", "80");
  expect_conformance(Effort::quick, cuda::Pooling::on);
}

TEST_F(EmulatedGpu, ConformsWithoutBfloat16) {
  const test::ScopedVariable capability("KBIT_EMULATED_CAPABILITY", "75");
  expect_conformance(Effort::thorough, cuda::Pooling::on);
}

TEST_F(Gpu, KeepsWeightsAboutAsSmallAsTheirFiles) {
  cuda::CudaBackend gpu(0, 1);
  for (const auto& [name, most_bits] : {std::pair{"Q4_K", 4.65},
                                        {"Q5_K", 5.65},
                                        {"Q6_K", 6.58},
                                        {"Q8_0", 8.52},
                                        {"Q3_K", 4.58},
                                        {"AWQ", 4.27},
                                        {"GPTQ with desc_act", 4.27},
                                        {"MXFP4", 4.52},
                                        {"FP8", 8.02}}) {
    // The driver's pages are negligible beside a matrix this large.
    const MatrixFormat format{.rows = 1 << 18,
                              .cols = 1 << 14,
                              .scheme = conformance::checkpoint_scheme(name),
                              .compute = Compute::fast};
    EXPECT_TRUE(gpu.supports(format)) << name;
    EXPECT_LE(gpu.packed_bytes(format) * 8.0 / (format.rows * format.cols), most_bits) << name;
  }
}

TEST_F(Gpu, PlansTheBytesThatAMatrixTakes) {
  cuda::CudaBackend gpu(0, 1);
  for (const auto& [name, scheme] : conformance::checkpoint_schemes()) {
    const auto matrix = conformance::make_matrix(
        gpu, {.rows = 3, .cols = 256, .scheme = scheme, .compute = Compute::fast},
        std::vector<float>(768, 1));
    const cuda::GpuMatrix& packed = cuda::on_gpu(*matrix);
    EXPECT_EQ(gpu.packed_bytes(matrix->format()), packed.memory.bytes() + packed.order.bytes())
        << name;
    EXPECT_EQ(gpu.supports(matrix->format()), scheme.group_size >= 16) << name;
  }
}

// The conformance suite's matrices are too small to fill a real card, or a block's shared memory.
TEST_F(Gpu, GemvAgreesWithFloat32OnTallAndWideMatrices) {
  cuda::CudaBackend gpu(0, 1);
  Random random(1);
  const std::int64_t tall = 200 * gpu.properties().processors + 5;
  for (const auto& [rows, cols] : {std::pair<std::int64_t, std::int64_t>{tall, 128}, {20, 28672}}) {
    const auto values =
        conformance::random_normal(random, rows * cols, 1 / std::sqrt(static_cast<float>(cols)));
    const auto pack = [&, height = rows, width = cols](Compute compute) {
      return Weights{conformance::make_matrix(
          gpu, {.rows = height, .cols = width, .scheme = conformance::kNf4, .compute = compute},
          values)};
    };
    const Weights fast = pack(Compute::fast);
    const Weights exact = pack(Compute::float32);
    const Norm norm{conformance::random_tensor(gpu, random, 1, cols), 1e-5F};
    for (const int tokens : {1, 4, 13}) {
      const Tensor x = conformance::random_tensor(gpu, random, tokens, cols);
      for (const Norm* applied : {&norm, static_cast<const Norm*>(nullptr)}) {
        const auto product = [&](const Weights& weights) {
          return gpu.download<float>(gpu.linear(x, {&weights, 1}, {.norm = applied}));
        };
        EXPECT_THAT(product(fast), testing::Pointwise(testing::FloatNear(0.025F), product(exact)))
            << rows << " rows, " << tokens << " tokens";
      }
    }
  }
}

/// FP8 with a scale for each row. Row r holds the code r % 127 and has the scale r.
class CountingFp8 final : public quant::QuantizedSource {
 public:
  CountingFp8(std::int64_t height, int width, std::int64_t nan_row)
      : QuantizedSource({Codes::e4m3, 8, width}, height, width), nan_row_(nan_row) {}

  void fill(Range range, quant::QuantizedRows& out, std::int64_t at) const override {
    for (std::int64_t row = range.first; row < range.end(); ++row, ++at) {
      std::fill_n(out[at].codes, cols(), row % 127);
      if (row == nan_row_) out[at].codes[5] = 0xFF;
      out[at].scales[0] = static_cast<float>(row);
    }
  }

 private:
  std::int64_t nan_row_;
};

/// Multiplies `source` by a token that picks its first column.
void expect_first_column(const CountingFp8& source, std::int64_t nan_row) {
  cuda::CudaBackend gpu(0, 2);
  const Weights weights{gpu.pack({.rows = source.rows(),
                                  .cols = source.cols(),
                                  .scheme = source.scheme(),
                                  .compute = Compute::fast},
                                 source)};
  std::vector<float> x(source.cols());
  x[0] = 1;
  const std::vector<float> y = gpu.download<float>(gpu.linear(gpu.upload(x, 1), {&weights, 1}, {}));
  for (std::int64_t row = 0; row < source.rows(); ++row) {
    const float expected = row == nan_row ? NAN : code_values(source.scheme())[row % 127] * row;
    ASSERT_THAT(y[row],
                testing::NanSensitiveFloatNear(expected, row == nan_row ? 0 : expected / 200))
        << row;
  }
}

TEST_F(Gpu, MultipliesByEveryFp8CodeAndKeepsNan) {
  expect_first_column(CountingFp8(130, 64, 128), 128);
}

TEST_F(Gpu, PacksAMatrixOfSeveralBands) {
  expect_first_column(CountingFp8(4096 + 19, 4096, -1), -1);
}

TEST_F(EmulatedGpu, HidesItsMemoryFromTheHost) {
  cuda::CudaBackend gpu(0, 1);
  const Tensor x = gpu.upload(std::vector<float>{1, 2});
  EXPECT_THAT(gpu.download<float>(x), testing::ElementsAre(1, 2));
  EXPECT_DEATH(std::ignore = *x.data<volatile float>() + 1, testing::_);
}

TEST_F(Gpu, KeepsTheOrderOfWritesOfAnySize) {
  cuda::CudaBackend gpu(0, 1);
  const Tensor bytes = gpu.allocate(DType::uint8, 1, 300'000);
  std::vector<std::uint8_t> expected(bytes.cols());
  gpu.clear(bytes);
  Random random(1);
  for (int i = 1; i < 120; ++i) {
    if (i % 7 == 0) gpu.begin_step();
    const std::int64_t size = 1 + random.below(i % 3 == 0 ? 40 : (i % 50 == 1 ? 200'000 : 120'000));
    const std::int64_t first = random.below(bytes.cols() - size);
    std::fill_n(expected.begin() + first, size, i);
    gpu.write(bytes.columns(first, size), &expected[first]);
  }
  EXPECT_TRUE(gpu.download<std::uint8_t>(bytes) == expected);
}

TEST_F(EmulatedGpu, RunsStepsPlainlyIfAGraphCannotBeMade) {
  const test::ScopedVariable fault("KBIT_EMULATED_NO_GRAPHS", "1");
  cuda::CudaBackend gpu(0, 1);
  const Tensor x = gpu.allocate(DType::float32, 1, 1);
  for (const float step : {1.0F, 2.0F, 3.0F}) {
    gpu.begin_step();
    gpu.write(x, &step);
    EXPECT_EQ(gpu.download<float>(gpu.scale_add(x, 2, {}))[0], 2 * step);
  }
  EXPECT_EQ(gpu.stream().graph_launches(), 0);
}

TEST_F(EmulatedGpu, ReportsAFailureThatSurfacesWhileMemoryIsFreed) {
  cuda::CudaBackend gpu(0, 1, cuda::Pooling::off);
  gpu.begin_step();
  gpu.stream().launch(cuda::Clear{}, {1, 70'000});
  gpu.temporary(DType::uint8, 1, 1);
  EXPECT_THAT(test::error_of([&] { gpu.wait(); }), HasSubstr("65,535"));
  gpu.wait();
}

TEST_F(Gpu, SaysWhatWasPlannedWhenMemoryRunsOutAndGoesOn) {
  cuda::CudaBackend gpu(0, 1);
  gpu.note_plan("weights 3 GB");
  const auto too_many = static_cast<std::int64_t>(2 * gpu.properties().total_bytes);
  EXPECT_THAT(
      test::error_of([&] { gpu.temporary(DType::uint8, 1, too_many); }),
      AllOf(HasSubstr("out of memory"), HasSubstr("weights 3 GB"), HasSubstr("--max-memory")));
  EXPECT_EQ(gpu.sum_of_squares(std::vector{gpu.upload(std::vector<float>{3, 4})}), 25);
}

TEST_F(EmulatedGpu, GivesIdlePoolsBackBeforeItGivesUp) {
  cuda::CudaBackend gpu(0, 1);
  gpu.temporary(DType::uint8, 600, 1 << 20);
  EXPECT_TRUE(gpu.temporary(DType::uint8, 700, 1 << 20));
}

/// Each rank adds its number and more, in steps that become two graphs.
void expect_sums_over_ranks(int size) {
  const cuda::Communicator::Id id = cuda::make_communicator_id();
  const auto run_rank = [&](int rank) {
    cuda::CudaBackend gpu(rank, 1);
    NcclGroup ranks(gpu, id, rank, size);
    const Tensor x = gpu.allocate(DType::float32, 1, 2);
    for (const float step : {1.0F, 2.0F, 3.0F}) {
      gpu.begin_step();
      gpu.write(x, std::array{step, static_cast<float>(rank)}.data());
      const Tensor doubled = gpu.scale_add(x, 2, {});
      ranks.all_reduce_sum(doubled);
      EXPECT_THAT(gpu.download<float>(gpu.scale_add(doubled, 1, {})),
                  testing::ElementsAre(2 * step * size, size * (size - 1)));
    }
    EXPECT_EQ(gpu.stream().graph_launches(), 4);
  };
  std::vector<std::jthread> others;
  for (int rank = 1; rank < size; ++rank) others.emplace_back(run_rank, rank);
  run_rank(0);
}

TEST_F(Gpu, SumsOverOneRank) {
  if (!fs::exists(module_path("nccl"))) GTEST_SKIP() << "kbit was built without NCCL";
  expect_sums_over_ranks(1);
}

TEST_F(EmulatedGpu, SumsOverTwoRanks) {
  expect_sums_over_ranks(2);
}

}  // namespace
}  // namespace kbit
