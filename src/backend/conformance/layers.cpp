// Checks of the norms, RoPE, cross-entropy, attention and sampling.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backend/conformance/checks.h"

namespace kbit::conformance {
namespace {

void check_rowwise(Checks& checks) {
  for (const int cols : {2, 38, 576}) {
    for (const bool layer_norm : {false, true}) {
      checks.compare("RMSNorm and LayerNorm", {1e-6, 4e-6}, [&](Backend& backend, Random& random) {
        const Norm norm{backend.upload(random_normal(random, cols)), 1e-3F,
                        layer_norm ? backend.upload(random_normal(random, cols)) : Tensor()};
        const Tensor x = backend.upload(random_normal(random, 3L * cols), 3);
        return backend.download<float>(
            backend.scale_add(backend.normalize(x, norm), 3, layer_norm ? x : Tensor()));
      });
    }
    for (const RopeStyle style : {RopeStyle::neox, RopeStyle::interleaved}) {
      checks.compare("QK-norm and RoPE", {1e-6, 2e-6}, [&](Backend& backend, Random& random) {
        const AttentionShape shape{.heads = 2, .kv_heads = 1, .head_dim = cols + 2};
        const Tensor qkv = backend.upload(random_normal(random, 2 * shape.qkv_width()), 2);
        const Norm queries{backend.upload(random_normal(random, shape.head_dim)), 1e-3F};
        backend.qk_norm(qkv, shape, queries,
                        {backend.upload(random_normal(random, shape.head_dim)), 1e-3F});
        const BatchLayout layout{.positions = backend.upload(std::vector{1, 999}),
                                 .lengths = backend.upload(std::vector{2, 1000})};
        const Rope rope{backend.upload(random_normal(random, cols), 2), 500, 1.25F, 0.5F,
                        cols == 2 ? 0 : 300};
        backend.apply_rope(qkv, shape, backend.rope_table(layout, rope), style,
                           cols == 38 ? RopeDirection::inverse : RopeDirection::forward);
        return backend.download<float>(qkv);
      });
    }
    checks.compare("cross-entropy", {1e-6, 4e-6}, [&](Backend& backend, Random& random) {
      const Tensor losses = backend.allocate(DType::float32, 2, 2);
      Floats values = random_normal(random, 2L * cols, 10);
      // Both targets tie for the largest logit. Only the first is the argmax.
      values[0] = values[cols - 1] = values[cols] = values.back() = std::ranges::max(values) + 1;
      const Tensor logits = backend.upload(values, 2);
      backend.cross_entropy(logits, backend.upload(std::vector{0, cols - 1}), losses,
                            cols == 38 ? 0 : 3);
      return joined({logits, losses});
    });
    checks.compare("entropy and mean logit", {4e-6, 8e-6}, [&](Backend& backend, Random& random) {
      const Tensor losses = backend.allocate(DType::float32, 3, 4);
      const Tensor logits = backend.upload(random_normal(random, 3L * cols, 3), 3);
      backend.cross_entropy(logits, backend.upload(std::vector{0, 1, cols - 1}), losses,
                            cols == 38 ? 0 : 1);
      backend.scale_rows(logits, backend.upload(std::vector{2.0F, 0.0F, -0.5F}, 3));
      return joined({logits, losses});
    });
  }
}

BatchLayout layout_of(Backend& backend, const std::vector<std::int32_t>& positions,
                      const std::vector<SequenceRows>& sequences, const Tensor& block_table) {
  BatchLayout layout{backend.upload(positions),
                     backend.allocate(DType::int32, std::ssize(sequences), 3), block_table};
  backend.write(layout.sequences, sequences.data());
  return layout;
}

// Queries without keys pass through QK-norm and RoPE, and attend from some of the cached positions.
void check_shared_kv(Checks& checks) {
  checks.compare("attention: shared KV", {0.008, 0.012}, [](Backend& backend, Random& random) {
    const AttentionShape shape{.heads = 4, .kv_heads = 2, .head_dim = 16};
    const auto cache = backend.make_kv_cache(shape, DType::float16, 2);
    const Tensor blocks = backend.upload(std::vector{1, 0});
    std::vector<std::int32_t> positions(40);
    std::iota(positions.begin(), positions.end(), 0);
    backend.store_kv(random_tensor(backend, random, 40, shape.cached_width()), *cache,
                     layout_of(backend, positions, {{0, 40, 0}}, blocks));
    const Tensor queries = random_tensor(backend, random, 3, shape.query_width());
    backend.qk_norm(queries, shape.queries_only(), {random_tensor(backend, random, 1, 16), 1e-3F},
                    {});
    backend.apply_rope(queries, shape.queries_only(), random_tensor(backend, random, 3, 8),
                       RopeStyle::neox, RopeDirection::forward);
    const BatchLayout some = layout_of(backend, {7, 38, 39}, {{0, 1, 0}, {1, 2, 0}}, blocks);
    return backend.download<float>(
        backend.attend(queries, *cache, some, {.scale = 0.25F, .window = 20}));
  });
}

// RoPE turns only a part of each head, and a head's size is no multiple of a vector's.
void check_rope_and_store_kv(Checks& checks, RopeStyle style, bool scales_queries) {
  checks.compare("RoPE with the KV store", {1.5e-5, 4e-5}, [&](Backend& backend, Random& random) {
    constexpr int kTokens = 35;
    const AttentionShape shape{.heads = 4, .kv_heads = 2, .head_dim = 14};
    const auto cache = backend.make_kv_cache(shape, DType::float32, 2);
    std::vector<std::int32_t> positions(kTokens);
    std::iota(positions.begin(), positions.end(), 0);
    const BatchLayout layout =
        layout_of(backend, positions, {{0, kTokens, 0}}, backend.upload(std::vector{1, 0}));
    const Tensor qkv = random_tensor(backend, random, kTokens, shape.qkv_width());
    const Tensor table = random_tensor(backend, random, kTokens, scales_queries ? 11 : 10);
    backend.rope_and_store_kv(qkv, table, style, *cache, layout);
    return backend.download<float>(backend.attend(qkv, *cache, layout, {.scale = 0.1F}));
  });
}

// Two sequences on interleaved blocks grow by uneven steps, across blocks and segments.
void check_attention(Checks& checks, const AttentionShape& shape, DType dtype,
                     const AttentionParams& rules, PerHead per_head = {}) {
  const bool fast = dtype == DType::float16;
  const char* name = fast ? "attention: fast" : "attention: exact";
  checks.compare(
      dtype == DType::int8 ? "attention: int8 KV cache" : name,
      fast ? Limit{0.008, 0.012} : Limit{1.5e-5, 4e-5}, [&](Backend& backend, Random& random) {
        constexpr int kBlocks = 10;
        AttentionParams params = per_head.added_to(rules, backend, random, shape.heads);
        params.scale = 2 / std::sqrt(static_cast<float>(shape.head_dim));
        const auto cache = backend.make_kv_cache(shape, dtype, 2 * kBlocks);
        std::vector<std::int32_t> blocks(2 * kBlocks);
        for (int i = 0; i < 2 * kBlocks; ++i)
          blocks[i] = (kBlocks - 1 - i % kBlocks) * 2 + i / kBlocks;
        std::vector<std::array<int, 2>> steps{{35, 1}, {100, 2}, {1, 1}};
        if (checks.thorough) steps.insert(steps.end(), {{119, 5}, {1, 0}, {1, 0}, {3, 0}, {2, 31}});
        std::array<int, 2> lengths{};
        Floats all;
        for (const auto& step : steps) {
          std::vector<std::int32_t> positions;
          std::vector<SequenceRows> sequences;
          for (int s = 0; s < 2 && step[s] > 0; ++s) {
            sequences.push_back({static_cast<int>(positions.size()), step[s], s * kBlocks});
            for (int i = 0; i < step[s]; ++i) positions.push_back(lengths[s]++);
          }
          const BatchLayout layout =
              layout_of(backend, positions, sequences, backend.upload(blocks));
          const std::int64_t tokens = std::ssize(positions);
          const Tensor qkv =
              backend.upload(random_normal(random, tokens * shape.qkv_width()), tokens);
          const Floats y = backend.download<float>(backend.attention(qkv, *cache, layout, params));
          all.insert(all.end(), y.begin(), y.end());
        }
        return all;
      });
}

void check_sampling(Checks& checks) {
  const std::vector<SamplingParams> settings{
      {},
      {.repetition_penalty = 3},
      {.temperature = 1},
      {.temperature = 1e-30F, .top_p = 0.9F},
      {.temperature = 2, .top_k = 7},
      {.temperature = 2, .top_p = 0.6F},
      {.temperature = 2, .top_p = 0},
      {.temperature = 3, .min_p = 0.2F},
      {.repetition_penalty = 1.5F, .temperature = 2, .top_k = 40, .top_p = 0.8F, .min_p = 0.1F}};
  for (const int vocabulary : {5, 1003, 9001}) {
    const size_t rounds = checks.thorough && vocabulary < 9001 ? 20 : 1;
    checks.compare("sampling", 0, [&](Backend& backend, Random& random) {
      std::vector<TokenId> history(vocabulary / 2);
      for (TokenId& id : history) id = static_cast<TokenId>(random.below(vocabulary));
      std::vector<SampleRequest> draws;
      for (size_t i = 0; i < settings.size() * rounds; ++i) {
        draws.push_back({settings[i % settings.size()], history});
        draws.back().sampling.seed = i;
      }
      Floats logits = random_normal(random, std::ssize(draws) * vocabulary, 3);
      logits[1] = -HUGE_VALF;
      logits.back() = NAN;
      const auto ids = backend.download<TokenId>(
          backend.sample(backend.upload(logits, std::ssize(draws)), draws));
      return Floats(ids.begin(), ids.end());
    });
  }
}

}  // namespace

void check_layers(Checks& checks) {
  check_rowwise(checks);
  for (const DType dtype : {DType::float16, DType::float32}) {
    check_attention(checks, {.heads = 6, .kv_heads = 2, .head_dim = 24}, dtype, {});
    check_attention(checks, {.heads = 4, .kv_heads = 2, .head_dim = 16}, dtype,
                    {.softcap = 3, .window = 70}, {.slopes = true});
    if (checks.thorough || dtype == DType::float16) check_attention(checks, {2, 1, 128}, dtype, {});
    if (!checks.thorough) continue;
    check_attention(checks, {.heads = 1, .kv_heads = 1, .head_dim = 256}, dtype, {});
    check_attention(checks, {.heads = 2, .kv_heads = 2, .head_dim = 80}, dtype, {});
    check_attention(checks, {.heads = 7, .kv_heads = 1, .head_dim = 6}, dtype, {});
    for (const int window : {1, 5, 128, 129}) {
      check_attention(checks, {.heads = 1, .kv_heads = 1, .head_dim = 8}, dtype,
                      {.window = window});
    }
  }
  if (checks.has_int8_cache()) {
    check_attention(checks, {6, 2, 24}, DType::int8, {});
    if (checks.thorough)
      check_attention(checks, {2, 2, 64}, DType::int8, {.softcap = 3, .window = 70},
                      {.slopes = true});
  }
  for (const DType dtype : {DType::float16, DType::float32, DType::int8}) {
    if (dtype == DType::int8 && !checks.has_int8_cache()) continue;
    check_attention(checks, {.heads = 4, .kv_heads = 2, .head_dim = 28, .latent_dim = 20}, dtype,
                    {.window = 70}, {.sinks = true});
    if (checks.thorough || dtype == DType::float16)
      check_attention(checks, {1, 1, 262}, dtype, {.window = 40}, {.sinks = true});
    if (checks.thorough) check_attention(checks, {1, 1, 576, 512}, dtype, {.window = 50});
  }
  check_rope_and_store_kv(checks, RopeStyle::neox, true);
  check_rope_and_store_kv(checks, RopeStyle::interleaved, false);
  check_shared_kv(checks);
  check_sampling(checks);
}

}  // namespace kbit::conformance
