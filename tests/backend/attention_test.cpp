#include <numeric>
#include <vector>

#include "backend/conformance/checks.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "support/support.h"

namespace kbit {
namespace {

/// The tokens of one sequence from position `first` on, in KV blocks with consecutive numbers.
BatchLayout consecutive_tokens(Backend& backend, int first, int count) {
  std::vector<std::int32_t> positions(count);
  std::iota(positions.begin(), positions.end(), first);
  const SequenceRows sequence{0, count, 0};
  BatchLayout layout{backend.upload(positions), backend.allocate(DType::int32, 1, 3),
                     backend.upload(std::vector{0, 1, 2, 3, 4})};
  backend.write(layout.sequences, &sequence);
  return layout;
}

// Many threads divide the heads of a KV head, and the segments, when they have few tokens.
TEST(CpuAttention, GivesSomeRowsOnManyThreadsTheBitsOfAllRowsOnOne) {
  constexpr int kTokens = 131;
  for (const auto& [shape, dtype] : {std::pair{AttentionShape{4, 1, 512}, DType::float16},
                                     {{4, 1, 576, 512}, DType::float16},
                                     {{64, 1, 24, 20}, DType::int8}}) {
    const auto rows_of = [&, own_shape = shape, type = dtype](int threads, int first, int count) {
      cpu::CpuBackend backend(cpu::available_isas().front(), threads);
      Random random(5);
      const auto cache = backend.make_kv_cache(own_shape, type, 5);
      const Tensor qkv =
          conformance::random_tensor(backend, random, kTokens, own_shape.qkv_width());
      const AttentionParams params{
          .scale = 0.05F, .sinks = conformance::random_tensor(backend, random, 1, own_shape.heads)};
      backend.store_kv(qkv, *cache, consecutive_tokens(backend, 0, kTokens));
      return backend.download<float>(backend.attend(
          qkv.slice(first, count), *cache, consecutive_tokens(backend, first, count), params));
    };
    const std::vector<float> all = rows_of(1, 0, kTokens);
    for (const auto& [first, count] : {std::pair{40, 1}, {126, 3}, {130, 1}}) {
      const auto start = all.begin() + first * shape.output_width();
      EXPECT_TRUE(rows_of(5, first, count) ==
                  std::vector(start, start + count * shape.output_width()))
          << shape.head_dim << " from " << first;
    }
  }
}

TEST(CpuAttention, StoresACompressedKeyOnce) {
  const cpu::CpuBackend backend(cpu::available_isas().front(), 1);
  EXPECT_EQ(backend.kv_block_bytes({20, 1, 576, 512}, DType::float16), kKvBlockTokens * 576 * 2);
}

}  // namespace
}  // namespace kbit
