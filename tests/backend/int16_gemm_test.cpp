// The int16 GEMM against the float GEMM.
#include <algorithm>
#include <cmath>

#include "backend/conformance/checks.h"
#include "backend/cpu/gemm_operands.h"
#include "backend/cpu/isa.h"
#include "support/support.h"

namespace kbit {
namespace {

std::vector<std::string> isas_with_shorts() {
  std::vector<std::string> isas = cpu::available_isas();
  std::erase_if(
      isas, [](const std::string& isa) { return cpu::kernels_for(isa).int16.multiply == nullptr; });
  return isas;
}

class Int16Gemm : public testing::TestWithParam<std::string> {
 protected:
  using Floats = std::vector<float>;

  /// Adds a · b to ones. Those in a last row and column must stay.
  Floats multiply(const Floats& a, const Floats& b, std::int64_t depth) {
    cpu::GemmOperands factors(backend.machine().kernels, true);
    const Tensor left = backend.upload(a, std::ssize(a) / depth);
    const Tensor right = backend.upload(b, depth);
    const std::int64_t cols = right.cols();
    Floats c((left.rows() + 1) * (cols + 1), 1);
    factors.multiply({factors.left(factors.room_for_left(left)),
                      factors.right(factors.room_for_right(right)), c.data(), cols + 1, left.rows(),
                      cols, depth, 1, true});
    Floats result;
    for (std::int64_t i = 0; i < std::ssize(c); ++i) {
      if (i / (cols + 1) < left.rows() && i % (cols + 1) < cols) {
        result.push_back(c[i] - 1);
      } else {
        EXPECT_EQ(c[i], 1) << "past the edge, at " << i;
      }
    }
    return result;
  }

  cpu::CpuBackend backend{GetParam(), 1};
  Random random{5};
};

INSTANTIATE_TEST_SUITE_P(, Int16Gemm, testing::ValuesIn(isas_with_shorts()), [](const auto& test) {
  std::string name = test.param;
  std::ranges::replace(name, '-', '_');
  return name;
});

TEST_P(Int16Gemm, AreAsPreciseInSmallRowsAndColumnsAsInLargeOnes) {
  const auto size_of = [](std::int64_t i) { return std::pow(100.0F, static_cast<float>(i % 3)); };
  for (const auto [rows, depth, cols] :
       {std::array<std::int64_t, 3>{1, 1, 1}, {8, 16, 64}, {19, 5, 119}, {7, 301, 37}}) {
    Floats a = conformance::random_normal(random, rows * depth);
    Floats b = conformance::random_normal(random, depth * cols);
    for (std::int64_t i = 0; i < rows * depth; ++i) a[i] *= size_of(i / depth);
    for (std::int64_t i = 0; i < depth * cols; ++i) b[i] *= size_of(i % cols);
    const Floats c = multiply(a, b, depth);
    for (std::int64_t i = 0; i < rows * cols; ++i) {
      double expected = 0;
      for (std::int64_t k = 0; k < depth; ++k)
        expected += double{a[i / cols * depth + k]} * b[k * cols + i % cols];
      const double unit = size_of(i / cols) * size_of(i % cols) * static_cast<double>(depth);
      ASSERT_NEAR(c[i], expected, 2e-4 * unit) << "depth " << depth << ", output " << i;
    }
  }
}

TEST_P(Int16Gemm, DoNotOverflowWhenAllTermsAgreeOrOneIsAll) {
  constexpr std::int64_t kDepth = 140;
  EXPECT_NEAR(multiply(Floats(kDepth, -3), Floats(kDepth, 5), kDepth)[0], -15 * kDepth, 1);
  Floats lone(kDepth);
  lone[77] = 9;
  EXPECT_NEAR(multiply(lone, lone, kDepth)[0], 81, 1e-3);
}

TEST_P(Int16Gemm, KeepZerosAndDoNotHideValuesThatAreNotFinite) {
  const Floats odd{0, 0, 0, 0, 0, NAN, 0, 0, HUGE_VALF};
  const Floats ones(3, 1);
  // The same three are the rows of a left factor, and the columns of a right one.
  for (const Floats& c :
       {multiply(odd, ones, 3), multiply(ones, {0, 0, 0, 0, 0, 0, 0, NAN, HUGE_VALF}, 3)}) {
    EXPECT_EQ(c[0], 0);
    EXPECT_FALSE(std::isfinite(c[1]));
    EXPECT_FALSE(std::isfinite(c[2]));
  }
}

// Keys have a large bias, one of them takes most of the attention, and gradients are tiny.
TEST_P(Int16Gemm, GiveAttentionTheGradientsOfFloats) {
  constexpr AttentionShape kShape{.heads = 2, .kv_heads = 1, .head_dim = 40};
  const int tokens = cpu::is_emulation(GetParam()) ? 71 : 1001;
  const SequenceRows sequence{0, tokens, 0};
  const BatchLayout layout{.sequences = backend.allocate(DType::int32, 1, 3)};
  backend.write(layout.sequences, &sequence);
  const Tensor values = conformance::random_tensor(backend, random, tokens, kShape.qkv_width());
  for (int t = 0; t < tokens; ++t) {
    values.data<float>(t)[0] = 8;
    values.data<float>(t)[kShape.query_width() + 1] += 100;
  }
  values.data<float>()[kShape.query_width()] = 9;
  const Tensor qkv = backend.compress(values, DType::float16);
  const Tensor dy =
      conformance::random_tensor(backend, random, tokens, kShape.query_width(), 1e-8F);
  for (const int window : {0, 21}) {
    const AttentionParams params{.scale = 0.16F, .window = window};
    const Tensor exact =
        backend.attention_backward(backend.expand(qkv), kShape, layout, params, dy);
    const Tensor rounded = backend.attention_backward(qkv, kShape, layout, params, dy);
    for (int head = 0; head < 4; ++head) {
      double errors = 0;
      double squares = 0;
      // The first token's gradients would drown the others.
      for (int t = 1; t < tokens; ++t) {
        for (int i = head * kShape.head_dim; i < (head + 1) * kShape.head_dim; ++i) {
          errors += std::pow(double{rounded.data<float>(t)[i]} - exact.data<float>(t)[i], 2);
          squares += std::pow(double{exact.data<float>(t)[i]}, 2);
        }
      }
      EXPECT_GT(errors, 0);
      EXPECT_LT(std::sqrt(errors / squares), 1e-3) << "window " << window << ", head " << head;
    }
  }
}

}  // namespace
}  // namespace kbit
