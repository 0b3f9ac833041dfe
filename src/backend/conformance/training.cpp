// Checks of the kernels of training, and of the float GEMM.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <string>

#include "backend/conformance/checks.h"
#include "base/arithmetic.h"

namespace kbit::conformance {
namespace {

struct Arithmetic {
  std::string name;
  Limit limit;
  /// Fast arithmetic holds scales in float16, and may hold the LM head in 8 bits.
  Limit row_norm_limit;
};

void check_linear_backward(Checks& checks, MatrixFormat format, const Arithmetic& arithmetic,
                           std::int64_t tokens, std::int64_t rows, std::int64_t cols) {
  format.rows = rows;
  format.cols = cols;
  checks.compare("backward matmul: " + arithmetic.name, arithmetic.limit,
                 [&](Backend& backend, Random& random) {
                   const float spread = 1 / std::sqrt(static_cast<float>(rows));
                   const std::array<Weights, 2> group{
                       {{make_matrix(backend, format, random_normal(random, rows * cols, spread))},
                        {make_matrix(backend, format, random_normal(random, rows * cols, spread)),
                         {},
                         random_tensor(backend, random, 1, rows)}}};
                   Floats dy = random_normal(random, tokens * 2 * rows, 1e-7F);
                   dy[3] = 1e-5F;
                   const Tensor dx = backend.upload(Floats(tokens * cols, 1e-7F), tokens);
                   backend.linear_backward(backend.upload(dy, tokens), group, dx,
                                           tokens == 7 ? Into::add : Into::replace);
                   // The outlier's token has larger results, and errors in proportion.
                   Floats results = backend.download<float>(dx);
                   const float excess = std::hypot(1.0F, 100 * spread);
                   for (float& value : std::span(results).first(cols)) value /= excess;
                   return results;
                 });
  checks.compare("row norms: " + arithmetic.name, arithmetic.row_norm_limit,
                 [&](Backend& backend, Random& random) {
                   return backend.download<float>(backend.squared_row_norms(
                       *make_matrix(backend, format, random_normal(random, rows * cols))));
                 });
}

void check_head_loss(Checks& checks, MatrixFormat format, const Arithmetic& arithmetic) {
  constexpr int kTokens = 7;
  constexpr int kVocabulary = 270;
  format.rows = kVocabulary;
  format.cols = 64;
  checks.compare("LM head and loss: " + arithmetic.name, arithmetic.limit,
                 [&](Backend& backend, Random& random) {
                   const LmHead head{{make_matrix(
                       backend, format, random_normal(random, kVocabulary * format.cols, 0.125F))}};
                   std::vector<TokenId> targets(kTokens);
                   for (int t = 0; t < kTokens; ++t)
                     targets[t] = t * (kVocabulary - 1) / (kTokens - 1);
                   const Tensor losses = backend.allocate(DType::float32, kTokens, 2);
                   const Tensor dx = random_tensor(backend, random, kTokens, format.cols);
                   backend.head_loss(random_tensor(backend, random, kTokens, format.cols), head,
                                     backend.upload(targets), losses, 50, dx);
                   Floats both = backend.download<float>(dx);
                   const Floats pairs = backend.download<float>(losses);
                   for (size_t i = 0; i < pairs.size(); i += 2) both.push_back(pairs[i]);
                   return both;
                 });
}

void check_divergence(Checks& checks, const DivergenceParams& params, std::int64_t vocabulary) {
  checks.compare("divergence from a teacher", {2e-5, 1e-4}, [&](Backend& backend, Random& random) {
    constexpr int kTokens = 2;
    const Tensor logits = random_tensor(backend, random, kTokens, vocabulary, 2);
    const Tensor teacher =
        backend.scale_add(random_tensor(backend, random, kTokens, vocabulary), 1, logits);
    const Tensor losses = backend.allocate(DType::float32, kTokens, 2);
    backend.divergence(logits, teacher, params, losses, 40);
    return joined({logits, losses});
  });
}

void check_float_gemm(Checks& checks, int rows, int depth, int cols) {
  for (int ways = 0; ways < 4; ++ways) {
    checks.compare("float GEMM", kFloat32Limit, [&](Backend& backend, Random& random) {
      const auto factor = [&](int height, int width, bool transposed) {
        return transposed ? View(random_tensor(backend, random, width, height)).transposed()
                          : View(random_tensor(backend, random, height, width + 2), 1, width);
      };
      const View a = factor(rows, depth, ways % 2 == 1);
      const View b = factor(depth, cols, ways / 2 == 1);
      const View c = factor(rows, cols, false);
      backend.matmul(a, b, 0.75F, c, ways == 0 ? Into::replace : Into::add);
      return backend.download<float>(c.tensor);
    });
  }
}

void check_rowwise_backward(Checks& checks) {
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    checks.compare("saved activations", 0, [&](Backend& backend, Random& random) {
      return backend.download<float>(
          backend.expand(backend.compress(random_tensor(backend, random, 3, 77), dtype)));
    });
  }
  for (const bool layer_norm : {false, true}) {
    checks.compare("norm, backward", {1e-6, 4e-6}, [&](Backend& backend, Random& random) {
      const AttentionShape shape{.heads = 1, .kv_heads = 1, .head_dim = 38};
      const Norm norm{random_tensor(backend, random, 1, 38), 1e-3F,
                      layer_norm ? random_tensor(backend, random, 1, 38) : Tensor()};
      const Tensor x = random_tensor(backend, random, 2, shape.qkv_width());
      const Tensor dy = random_tensor(backend, random, 2, shape.qkv_width());
      backend.qk_norm_backward(x, shape, norm, {random_tensor(backend, random, 1, 38), 1e-3F}, dy);
      return backend.download<float>(
          backend.normalize_backward(x, {random_tensor(backend, random, 1, x.cols()), 1e-3F}, dy));
    });
  }
  for (const LinearOptions& options : {LinearOptions{.activation = Activation::silu, .gated = true},
                                       {.activation = Activation::gelu},
                                       {.softcap = 2}}) {
    checks.compare("activation, backward", {1e-6, 5e-6}, [&](Backend& backend, Random& random) {
      const Tensor y = random_tensor(backend, random, 3, 42);
      return backend.download<float>(
          backend.activate_backward(y, options, backend.activate(y, options)));
    });
  }
}

void check_attention_backward(Checks& checks, const AttentionShape& shape,
                              const AttentionParams& rules, PerHead per_head, bool fast) {
  checks.compare(
      fast ? "attention, backward: fast" : "attention, backward: exact",
      fast ? Limit{0.004, 0.07} : Limit{1e-5, 4e-5}, [&](Backend& backend, Random& random) {
        const std::vector<SequenceRows> sequences{{0, 1, 0}, {1, checks.thorough ? 141 : 50, 0}};
        std::vector<std::int32_t> positions;
        for (const SequenceRows& sequence : sequences) {
          for (int i = 0; i < sequence.rows; ++i) positions.push_back(i);
        }
        const BatchLayout layout{backend.upload(positions), backend.allocate(DType::int32, 2, 3)};
        backend.write(layout.sequences, sequences.data());
        const AttentionParams params = per_head.added_to(rules, backend, random, shape.heads);
        const Tensor qkv = random_tensor(backend, random, std::ssize(positions), shape.qkv_width());
        const Tensor dy = random_tensor(backend, random, qkv.rows(), shape.query_width());
        return backend.download<float>(backend.attention_backward(
            fast ? backend.compress(qkv, DType::float16) : qkv, shape, layout, params, dy));
      });
}

// The second sequence ends within a tile of the CPU's kernels, and in the thorough suite has four.
void check_training_attention(Checks& checks, const AttentionShape& shape,
                              const AttentionParams& rules, PerHead per_head = {}) {
  checks.compare("attention, training", {0.008, 0.012}, [&](Backend& backend, Random& random) {
    const int tokens = checks.thorough ? 215 : 70;
    const std::vector<SequenceRows> sequences{{0, 1, 0}, {1, tokens, 1}};
    std::vector<std::int32_t> positions(1 + tokens);
    std::iota(positions.begin() + 1, positions.end(), 0);
    std::vector<std::int32_t> blocks(1 + divide_up(tokens, kKvBlockTokens));
    std::iota(blocks.begin(), blocks.end(), 0);
    const BatchLayout layout{backend.upload(positions), backend.allocate(DType::int32, 2, 3),
                             backend.upload(blocks)};
    backend.write(layout.sequences, sequences.data());
    const auto cache =
        backend.make_kv_cache(shape, DType::float16, static_cast<int>(blocks.size()));
    const AttentionParams params = per_head.added_to(rules, backend, random, shape.heads);
    const Tensor qkv = random_tensor(backend, random, 1 + tokens, shape.qkv_width());
    return backend.download<float>(backend.training_attention(qkv, *cache, layout, params));
  });
}

}  // namespace

void check_training(Checks& checks) {
  const Arithmetic quantized{"fast", {0.065, 0.045, 0.02}, {5e-3, 1e-3}};
  const Arithmetic rounded_head{"8-bit head, fast", quantized.limit, 5e-3};
  const Arithmetic float16{"float16, fast", {4e-6, 0.002}, 2e-6};
  const Arithmetic exact{"exact", kFloat32Limit, 2e-6};
  const std::vector<std::pair<MatrixFormat, Arithmetic>> kinds{
      {{.scheme = kNf4, .compute = Compute::fast}, quantized},
      {{.scheme = {Codes::fp4, 4, 32}, .compute = Compute::fast}, quantized},
      {{.dtype = DType::bfloat16, .compute = Compute::fast, .may_quantize = true}, rounded_head},
      {{.scheme = kLlmInt8, .compute = Compute::fast}, quantized},
      {{.dtype = DType::float16, .compute = Compute::fast}, float16},
      {{.scheme = kLlmInt8, .dequantized = true}, exact},
      {{.scheme = kNf4}, exact},
      {{.dtype = DType::bfloat16}, exact},
      {{.dtype = DType::float16}, exact}};
  for (const auto& [format, arithmetic] : kinds) {
    check_linear_backward(checks, format, arithmetic, 7, 70, 128);
    check_head_loss(checks, format, arithmetic);
    if (!checks.thorough) continue;
    check_linear_backward(checks, format, arithmetic, 1, 1200, 96);
    check_linear_backward(checks, format, arithmetic, 200, 5, 67);
  }
  std::vector<NamedScheme> schemes = checkpoint_schemes();
  if (!checks.thorough) schemes.resize(kCommonSchemes);
  for (const NamedScheme& named : schemes) {
    const MatrixFormat format{.scheme = named.scheme, .compute = Compute::fast};
    Arithmetic arithmetic = quantized;
    arithmetic.name = named.name + ", fast";
    check_linear_backward(checks, format, arithmetic, 7, 70, 256);
    if (!checks.thorough) continue;
    check_linear_backward(checks, format, arithmetic, 2, 300, 96);
    check_head_loss(checks, format, arithmetic);
    check_linear_backward(checks, {.scheme = named.scheme}, exact, 3, 20, 256);
  }
  for (const float beta : {0.0F, 0.3F, 1.0F}) {
    check_divergence(checks, {beta, 0.7F}, 77);
    if (checks.thorough) check_divergence(checks, {beta, 1}, 4500);
  }
  check_float_gemm(checks, 7, 5, 33);
  if (checks.thorough) {
    for (const auto [rows, depth, cols] : {std::array{1, 300, 16}, {50, 16, 300}, {16, 70, 130}})
      check_float_gemm(checks, rows, depth, cols);
  }
  check_rowwise_backward(checks);
  check_training_attention(checks, {.heads = 4, .kv_heads = 2, .head_dim = 20},
                           {.scale = 0.4F, .softcap = 3, .window = 21}, {.slopes = true});
  if (checks.thorough) {
    check_training_attention(checks, {3, 1, 64}, {.scale = 0.25F});
    check_training_attention(checks, {2, 2, 6}, {.scale = 0.7F}, {.slopes = true, .sinks = true});
    check_training_attention(checks, {1, 1, 200}, {.scale = 0.14F, .window = 130});
  }
  for (const bool fast : {false, true}) {
    check_attention_backward(checks, {.heads = 4, .kv_heads = 2, .head_dim = 20},
                             {.scale = 0.4F, .softcap = 3, .window = 21}, {.slopes = true}, fast);
    if (checks.thorough || fast)
      check_attention_backward(checks, {3, 1, 128}, {.scale = 0.1F}, {}, fast);
    if (!checks.thorough) continue;
    check_attention_backward(checks, {.heads = 2, .kv_heads = 2, .head_dim = 64}, {.scale = 0.2F},
                             {}, fast);
    check_attention_backward(checks, {1, 1, 200}, {.scale = 0.1F, .window = 90}, {}, fast);
  }
  for (const bool fast : {false, true}) {
    check_attention_backward(checks, {4, 2, 20}, {.scale = 0.3F}, {.sinks = true}, fast);
    if (checks.thorough || fast) {
      check_attention_backward(checks, {1, 1, checks.thorough && fast ? 512 : 262},
                               {.scale = 0.06F, .window = 20}, {.sinks = true}, fast);
    }
  }
}

}  // namespace kbit::conformance
