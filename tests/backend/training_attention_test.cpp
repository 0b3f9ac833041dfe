// The CPU's attention in training, on sequences of several tiles.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "backend/conformance/checks.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "support/support.h"

namespace kbit {
namespace {

/// Inputs for both passes, which float16 holds exactly.
struct AttentionCase {
  AttentionCase(const AttentionShape& heads, std::vector<int> rows)
      : shape(heads), lengths(std::move(rows)) {
    Random random(7);
    const int tokens = std::reduce(lengths.begin(), lengths.end());
    qkv = conformance::random_normal(random, tokens * shape.qkv_width());
    for (float& x : qkv) x = std::round(x * 16) / 16;
    dy = conformance::random_normal(random, tokens * shape.query_width());
  }

  float& key(int token) { return qkv[token * shape.qkv_width() + shape.query_width()]; }

  /// The result, and its gradient in the arithmetic that `saved` allows.
  std::pair<conformance::Floats, conformance::Floats> run(Backend& backend, DType saved) const {
    std::vector<std::int32_t> positions;
    std::vector<std::int32_t> blocks;
    std::vector<SequenceRows> sequences;
    for (const int length : lengths) {
      sequences.push_back(
          {static_cast<int>(positions.size()), length, static_cast<int>(blocks.size())});
      for (int i = 0; i < length; ++i) {
        positions.push_back(i);
        if (i % kKvBlockTokens == 0) blocks.push_back(static_cast<int>(blocks.size()));
      }
    }
    const BatchLayout layout{backend.upload(positions),
                             backend.allocate(DType::int32, std::ssize(sequences), 3),
                             backend.upload(blocks)};
    backend.write(layout.sequences, sequences.data());
    Random random(8);
    const AttentionParams params = per_head.added_to(rules, backend, random, shape.heads);
    const auto cache =
        backend.make_kv_cache(shape, DType::float32, static_cast<int>(blocks.size()));
    const Tensor x = backend.upload(qkv, std::ssize(positions));
    const Tensor kept = saved == DType::float32 ? x : backend.compress(x, saved);
    return {backend.download<float>(backend.training_attention(x, *cache, layout, params)),
            backend.download<float>(backend.attention_backward(kept, shape, layout, params,
                                                               backend.upload(dy, x.rows())))};
  }

  AttentionShape shape;
  std::vector<int> lengths;
  AttentionParams rules{.scale = 0.25F};
  conformance::PerHead per_head;
  conformance::Floats qkv;
  conformance::Floats dy;
};

double relative_l2_error(const conformance::Floats& actual, const conformance::Floats& expected) {
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    errors += std::pow(double{actual[i]} - expected[i], 2);
    squares += std::pow(double{expected[i]}, 2);
  }
  return std::sqrt(errors / squares);
}

void expect_results_of_the_reference(const AttentionCase& inputs) {
  ReferenceBackend reference;
  const auto [y, dx] = inputs.run(reference, DType::float32);
  for (const std::string& isa : cpu::available_isas()) {
    if (cpu::is_emulation(isa) && isa != cpu::available_isas().front()) continue;
    SCOPED_TRACE(isa);
    cpu::CpuBackend backend(isa, 2);
    const auto [fast_y, fast_dx] = inputs.run(backend, DType::float16);
    EXPECT_LT(relative_l2_error(fast_y, y), 1e-3);
    EXPECT_LT(relative_l2_error(fast_dx, dx), 1e-3);
    EXPECT_LT(relative_l2_error(inputs.run(backend, DType::float32).second, dx), 1e-5);
  }
}

// Some queries see nothing of their first tile of keys, unless the window ends at a tile's edge.
TEST(TrainingAttention, AppliesWindowsSoftcapAlibiAndSinksAcrossTiles) {
  AttentionCase inputs({.heads = 3, .kv_heads = 1, .head_dim = 10}, {64, 2, 211});
  for (const int window : {1, 64, 65, 100}) {
    SCOPED_TRACE(window);
    inputs.rules = {.scale = 0.5F, .softcap = window < 65 ? 0.0F : 2.0F, .window = window};
    inputs.per_head = {.slopes = window != 65, .sinks = window % 2 == 1};
    expect_results_of_the_reference(inputs);
  }
}

// The scores of even queries rise along the keys, and those of odd ones fall.
TEST(TrainingAttention, RescalesItsSumsWhenLaterScoresAreLarger) {
  constexpr int kTokens = 200;
  AttentionCase inputs({.heads = 1, .kv_heads = 1, .head_dim = 16}, {kTokens});
  for (int t = 0; t < kTokens; ++t) {
    inputs.qkv[t * inputs.shape.qkv_width()] = t % 2 == 0 ? 4 : -4;
    inputs.key(t) = static_cast<float>(t) / 8;
  }
  expect_results_of_the_reference(inputs);
}

TEST(TrainingAttention, GivesTheSameBitsOnAnyThreadsAndBesideOtherSequences) {
  const std::string isa = cpu::available_isas().front();
  cpu::CpuBackend one(isa, 1);
  cpu::CpuBackend three(isa, 3);
  // An odd number of heads is divided differently from an even one.
  for (const std::vector<int>& lengths : {std::vector{150, 70}, {150, 70, 3}}) {
    AttentionCase inputs({.heads = 9, .kv_heads = 3, .head_dim = 16}, lengths);
    // A power of two would hide where the scale is rounded.
    inputs.rules.scale = 0.3F;
    for (const DType saved : {DType::float16, DType::float32})
      EXPECT_TRUE(inputs.run(one, saved) == inputs.run(three, saved));
    const conformance::Floats together = inputs.run(one, DType::float16).first;
    inputs.lengths.resize(1);
    inputs.qkv.resize(lengths[0] * inputs.shape.qkv_width());
    inputs.dy.resize(lengths[0] * inputs.shape.query_width());
    const conformance::Floats alone = inputs.run(one, DType::float16).first;
    EXPECT_TRUE(std::equal(alone.begin(), alone.end(), together.begin()));
  }
}

TEST(TrainingAttention, DoesNotHideAQueryThatIsNotFinite) {
  AttentionCase inputs({.heads = 1, .kv_heads = 1, .head_dim = 16}, {100});
  inputs.qkv[90 * inputs.shape.qkv_width()] = NAN;
  cpu::CpuBackend backend(cpu::available_isas().front(), 1);
  const auto [y, dx] = inputs.run(backend, DType::float16);
  EXPECT_TRUE(std::isnan(y[90 * inputs.shape.query_width()]));
  EXPECT_TRUE(std::isfinite(y[91 * inputs.shape.query_width()]));
  EXPECT_TRUE(std::isnan(dx[90 * inputs.shape.qkv_width()]));
}

}  // namespace
}  // namespace kbit
