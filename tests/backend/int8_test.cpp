#include "backend/conformance/checks.h"
#include "backend/cpu/isa.h"
#include "backend/devices.h"
#include "support/support.h"

namespace kbit {
namespace {

std::vector<float> uneven_values(std::int64_t first, std::int64_t count, float factor) {
  std::vector<float> values;
  for (std::int64_t i = first; i < first + count; ++i) {
    const std::int64_t units = ((i * i * 31 + i * 7) % 2003 - 1001) * (1 + i / 64 * 37 % 11);
    values.push_back(static_cast<float>(units) / 4096 * factor);
  }
  return values;
}

// The expected values are from bitsandbytes 0.50.2's Linear8bitLt on a CPU, one token at a time.
TEST(Int8, ALayerEqualsBitsandbytesAtEachThreshold) {
  const std::vector<std::pair<float, std::vector<float>>> cases{
      {6, {-3.7654867F, 9.5125217F, -5.7146082F, 10.089614F, 5.2618561F, 0.35569286F}},
      {2, {-3.8509073F, 9.5739317F, -5.747983F, 10.122502F, 5.4238682F, 0.38218975F}},
      {0, {-4.0655928F, 9.5187855F, -5.5674257F, 10.181575F, 5.4229379F, 0.54505485F}},
  };
  const std::vector<float> weights = uneven_values(0, 390, 1);
  std::vector<float> x = uneven_values(500, 260, 1.37F);
  x[5] = 7.3F;
  x[130 + 77] = -6;
  // It reaches 6 only in float16.
  x[130 + 3] = 5.999F;

  std::vector<std::string> devices = cpu::available_isas();
  devices.emplace_back("reference");
  for (const std::string& device : devices) {
    const test::ScopedVariable isa("KBIT_ISA", device);
    const auto backend = open_device(device == "reference" ? device : "cpu", 1);
    MemorySource source(
        {reinterpret_cast<const std::byte*>(weights.data()), DType::float32, 3, 130});
    quant::Int8Matrix codes;
    backend->quantize(source, codes);
    for (const auto& [threshold, expected] : cases) {
      const Weights layer{backend->pack(
          {.rows = 3, .cols = 130, .scheme = conformance::kLlmInt8, .outlier_threshold = threshold},
          codes, 0)};
      // 1e-6 of the largest output.
      EXPECT_THAT(backend->download<float>(backend->linear(backend->upload(x, 2), {&layer, 1}, {})),
                  testing::Pointwise(testing::FloatNear(1e-5F), expected))
          << device << ", threshold " << threshold;
    }
  }
}

TEST(Int8, ADequantizedHeadIsNotQuantizedAgain) {
  const auto backend = open_device("cpu", 1);
  const std::vector<float> weights = uneven_values(0, 384, 1);
  MemorySource source({reinterpret_cast<const std::byte*>(weights.data()), DType::float32, 3, 128});
  quant::Int8Matrix codes;
  backend->quantize(source, codes);
  const auto products = [&](bool may_quantize) {
    const Weights head{backend->pack({.rows = 3,
                                      .cols = 128,
                                      .scheme = conformance::kLlmInt8,
                                      .compute = Compute::fast,
                                      .may_quantize = may_quantize,
                                      .dequantized = true},
                                     codes, 0)};
    const Tensor x = backend->upload(uneven_values(500, 128, 1));
    return backend->download<float>(backend->linear(x, {&head, 1}, {}));
  };
  EXPECT_EQ(products(true), products(false));
}

}  // namespace
}  // namespace kbit
