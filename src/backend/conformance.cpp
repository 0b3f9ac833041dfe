#include "backend/conformance.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include <fmt/core.h>

#include "backend/reference/reference_backend.h"
#include "base/arithmetic.h"
#include "base/random.h"

namespace kbit {
namespace {

using Floats = std::vector<float>;

Floats bells(Random& random, std::int64_t count, float spread = 1) {
  Floats values(count);
  for (float& value : values) value = random.bell() * spread;
  return values;
}

std::vector<std::byte> as_elements(const Floats& values, DType dtype) {
  std::vector<std::byte> bytes(values.size() * size_of(dtype));
  convert(values.data(), DType::float32, bytes.data(), dtype, values.size());
  return bytes;
}

std::shared_ptr<const Matrix> make_matrix(Backend& backend, const MatrixFormat& format,
                                          const Floats& values) {
  const DType dtype = is_quantized(format.storage) ? DType::float32 : dtype_of(format.storage);
  const std::vector<std::byte> bytes = as_elements(values, dtype);
  MemorySource source({bytes.data(), dtype, format.rows, format.cols});
  if (!is_quantized(format.storage)) return backend.pack(format, source);
  if (format.storage == Storage::int8) {
    quant::Int8Matrix codes;
    backend.quantize(source, codes);
    return backend.pack(format, codes, 0);
  }
  quant::FourBitMatrix codes{.storage = format.storage, .block_size = format.block_size};
  backend.quantize(source, codes);
  // Other encoders make negative scales.
  for (size_t i = 1; i < codes.scales.size(); i += 3) codes.scales[i] *= -1;
  return backend.pack(format, codes, 0);
}

struct ProductSize {
  std::int64_t tokens;
  std::int64_t rows;
  std::int64_t cols;
};

struct ProductKind {
  std::string_view name;
  MatrixFormat format;
  bool rounds;
};

class Suite {
 public:
  Suite(Backend& backend, Effort effort) : backend_(backend), thorough_(effort != Effort::quick) {}

  ConformanceReport run() {
    check_quantizing();
    check_products();
    check_rows();
    for (const Compute compute : {Compute::fast, Compute::float32}) {
      check_attention({.heads = 6, .kv_heads = 2, .head_dim = 24}, compute, {});
      check_attention({.heads = 4, .kv_heads = 2, .head_dim = 16}, compute,
                      {.cap = 3, .window = 70}, true);
      if (!thorough_) continue;
      check_attention({.heads = 2, .kv_heads = 2, .head_dim = 80}, compute, {});
      check_attention({.heads = 7, .kv_heads = 1, .head_dim = 6}, compute, {});
      for (const int window : {1, 5, 128, 129}) {
        check_attention({.heads = 1, .kv_heads = 1, .head_dim = 8}, compute, {.window = window});
      }
    }
    check_epilogues();
    check_experts();
    check_sampling();
    check_optimizers(backend_, report_);
    return std::move(report_);
  }

 private:
  /// Runs `kernel(backend, random)` on both sides with the same numbers, and records the largest
  /// difference, as a share of the expected value or of their root mean square if that is more.
  template <class Kernel>
  void compare(const std::string& name, double limit, const Kernel& kernel) {
    Random ours(++seed_);
    Random theirs(seed_);
    const Floats actual = kernel(backend_, ours);
    const Floats expected = kernel(reference_, theirs);
    // Processors differ in how their bfloat16 instructions round a sum.
    const bool is_defined = !name.ends_with("in bfloat16");
    double squares = 0;
    for (const double value : expected) squares += value * value;
    const double typical = std::sqrt(squares / static_cast<double>(expected.size()));
    double worst = actual.size() == expected.size() ? 0 : HUGE_VAL;
    for (size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
      if (is_defined)
        report_.digest = mix_bits(report_.digest + std::bit_cast<std::uint32_t>(actual[i]));
      if (actual[i] == expected[i]) continue;
      const double size = std::max<double>(typical, std::fabs(expected[i]));
      const double difference = std::fabs(static_cast<double>(actual[i]) - expected[i]) / size;
      worst = std::isnan(difference) ? HUGE_VAL : std::max(worst, difference);
    }

    auto check = std::ranges::find(report_.checks, name, &KernelCheck::kernel);
    if (check == report_.checks.end()) {
      check = report_.checks.insert(check, {backend_.info().isa, name, true, 0, limit});
    }
    check->error = std::max(check->error, worst);
    check->ok = check->ok && worst <= limit;
  }

  void check_quantizing() {
    for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
      for (const ProductSize size :
           {ProductSize{0, 3, 5}, {0, 7, 67}, {0, 65, 130}, {0, 40, 1024}}) {
        for (const MatrixFormat& format : {MatrixFormat{.storage = Storage::nf4},
                                           {.storage = Storage::fp4},
                                           {.storage = Storage::fp4, .block_size = 32},
                                           {.storage = Storage::nf4, .block_size = 4096},
                                           {.storage = Storage::int8}}) {
          if (thorough_ || size.cols == 130) check_encoder(format, dtype, size.rows, size.cols);
        }
      }
    }
  }

  void check_encoder(const MatrixFormat& format, DType dtype, std::int64_t rows,
                     std::int64_t cols) {
    compare(fmt::format("quantize: {}", name_of(format.storage)), 0,
            [&](Backend& backend, Random& random) {
              Floats weights = bells(random, rows * cols, 0.02F);
              if (cols > 128) {
                // A row of zeros, and a block whose values lie exactly on the thresholds.
                std::fill_n(weights.begin(), cols, 0.0F);
                if (is_four_bit(format.storage)) {
                  std::ranges::copy(quant::code_book(format.storage).thresholds, &weights[2048]);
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
              if (format.storage == Storage::int8) return scales_and_codes(quant::Int8Matrix());
              return scales_and_codes(
                  quant::FourBitMatrix{.storage = format.storage, .block_size = format.block_size});
            });
  }

  void check_products() {
    const std::vector<ProductKind> kinds{
        {"nf4, fast", {.storage = Storage::nf4, .compute = Compute::fast}, true},
        {"8-bit head",
         {.storage = Storage::bfloat16, .compute = Compute::fast, .may_round = true},
         true},
        {"fp4, blocks of 32, fast",
         {.storage = Storage::fp4, .block_size = 32, .compute = Compute::fast},
         true},
        {"nf4, blocks of 256, fast",
         {.storage = Storage::nf4, .block_size = 256, .compute = Compute::fast},
         true},
        {"int8", {.storage = Storage::int8, .outlier_threshold = 2}, false},
        {"int8, no outliers", {.storage = Storage::int8, .outlier_threshold = 0}, false},
        {"nf4, exact", {.storage = Storage::nf4}, false},
        {"fp4, blocks of 32, exact", {.storage = Storage::fp4, .block_size = 32}, false},
        {"nf4 in bfloat16", {.storage = Storage::nf4, .compute = Compute::bfloat16}, false},
        {"nf4 in float16", {.storage = Storage::nf4, .compute = Compute::float16}, false},
        {"float32 in bfloat16", {.storage = Storage::float32, .compute = Compute::bfloat16}, false},
        {"float32", {.storage = Storage::float32}, false},
        {"bfloat16", {.storage = Storage::bfloat16}, false},
        {"float16", {.storage = Storage::float16}, false}};
    std::vector<ProductSize> sizes{{1, 150, 192}, {8, 33, 128}};
    if (thorough_) {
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
    for (const ProductKind& kind : kinds) {
      for (const ProductSize& size : sizes) {
        for (const bool gated : {false, true}) check_product(kind, size, gated);
        if (kind.rounds) check_extreme_product(kind, size);
      }
    }
  }

  void check_product(const ProductKind& kind, const ProductSize& size, bool gated) {
    // Rounding costs about 1.3% of a typical output, and the gate multiplies two of those.
    const double limit = kind.rounds ? (gated ? 0.16 : 0.07) : 2e-5;
    // Where both sides round the input, the last bit of a norm could send them different ways.
    const bool sensitive =
        kind.format.storage == Storage::int8 || factor_type(kind.format.compute) != DType::float32;
    const auto name = fmt::format("{}product: {}", gated ? "gated " : "", kind.name);
    compare(name, limit, [&](Backend& backend, Random& random) {
      MatrixFormat format = kind.format;
      format.rows = size.rows;
      format.cols = size.cols;
      std::vector<Weights> group;
      for (int i = 0; i < (gated ? 2 : 3); ++i) {
        // The last of three has another size and type, and no bias.
        if (i == 2) format = {.rows = 5, .cols = size.cols, .storage = Storage::bfloat16};
        const float spread = 1 / std::sqrt(static_cast<float>(size.cols));
        group.push_back(
            {make_matrix(backend, format, bells(random, format.rows * size.cols, spread)),
             i < 2 ? backend.upload(bells(random, format.rows)) : Tensor()});
      }
      Floats x = bells(random, size.tokens * size.cols);
      for (float& value : x) value *= random.below(100) == 0 ? 30.0F : 1.0F;
      const Norm norm{backend.upload(Floats(size.cols, 0.75F)), 1e-5F};
      const std::int64_t width = gated ? size.rows : 2 * size.rows + 5;
      return backend.download<float>(backend.linear(
          backend.upload(x, size.tokens), group,
          {.norm = sensitive ? nullptr : &norm,
           .activation = gated ? Activation::silu : Activation::none,
           .gated = gated,
           .residual = backend.upload(bells(random, size.tokens * width), size.tokens)}));
    });
  }

  // Weights and values of full magnitude lose next to nothing in rounding, so one misplaced term
  // shows. Where their signs all agree, they drive every integer sum to its bound.
  void check_extreme_product(const ProductKind& kind, const ProductSize& size) {
    compare(fmt::format("extreme product: {}", kind.name), 0.03, [&](Backend& backend, Random& r) {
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
      return backend.download<float>(
          backend.linear(backend.upload(signs(size.tokens, 1e9F), size.tokens), {&weights, 1}, {}));
    });
  }

  static Weights exact_weights(Backend& backend, Random& random, std::int64_t rows,
                               std::int64_t cols) {
    return {make_matrix(backend, {.rows = rows, .cols = cols, .storage = Storage::nf4},
                        bells(random, rows * cols, 0.3F)),
            backend.upload(bells(random, rows)), backend.upload(bells(random, rows))};
  }

  void check_epilogues() {
    for (const LinearOptions& options : {LinearOptions{.activation = Activation::gelu},
                                         {.activation = Activation::gelu, .gated = true},
                                         {.cap = 2},
                                         {.cap = 50}}) {
      compare("epilogue", 2e-5, [&](Backend& backend, Random& random) {
        const std::array group{exact_weights(backend, random, 21, 64),
                               exact_weights(backend, random, 21, 64)};
        return backend.download<float>(
            backend.linear(backend.upload(bells(random, 3 * 64), 3), group, options));
      });
    }
  }

  void check_experts() {
    constexpr int kExperts = 5;
    constexpr int kChosen = 3;
    for (const int tokens : {1, 2, thorough_ ? 40 : 7}) {
      compare("experts", 5e-5, [&](Backend& backend, Random& random) {
        std::vector<std::vector<Weights>> gate_up;
        std::vector<std::vector<Weights>> down;
        for (int i = 0; i < kExperts; ++i) {
          gate_up.push_back(
              {exact_weights(backend, random, 32, 64), exact_weights(backend, random, 32, 64)});
          down.push_back({exact_weights(backend, random, 64, 32)});
        }
        Floats logits = bells(random, tokens * kExperts);
        logits[1] = logits[3];
        const auto [experts, shares] =
            backend.route(backend.upload(logits, tokens), kChosen, tokens == 2);
        const Tensor x = backend.upload(bells(random, tokens * 64), tokens);
        const Tensor hidden = backend.grouped_linear(
            x, experts, gate_up, {.activation = Activation::silu, .gated = true});
        const Tensor y = backend.grouped_linear(hidden, experts, down, {});
        return backend.download<float>(backend.mix(y, shares, tokens > 1 ? x : Tensor()));
      });
    }
  }

  void check_rows() {
    for (const int cols : {2, 38, 576}) {
      for (const bool centred : {false, true}) {
        compare("norm", 1e-5, [&](Backend& backend, Random& random) {
          const Norm norm{backend.upload(bells(random, cols)), 1e-3F,
                          centred ? backend.upload(bells(random, cols)) : Tensor()};
          const Tensor x = backend.upload(bells(random, 3L * cols), 3);
          return backend.download<float>(
              backend.scale_add(backend.normalize(x, norm), 3, centred ? x : Tensor()));
        });
      }
      for (const Pairing pairing : {Pairing::halves, Pairing::neighbours}) {
        compare("rotation", 2e-6, [&](Backend& backend, Random& random) {
          const AttentionShape shape{.heads = 2, .kv_heads = 1, .head_dim = cols + 2};
          const Tensor qkv = backend.upload(bells(random, 2 * shape.qkv_width()), 2);
          const Norm queries{backend.upload(bells(random, shape.head_dim)), 1e-3F};
          backend.normalize_heads(qkv, shape, queries,
                                  {backend.upload(bells(random, shape.head_dim)), 1e-3F});
          const BatchLayout layout{.positions = backend.upload(std::vector{1, 999}),
                                   .lengths = backend.upload(std::vector{2, 1000})};
          const Rotary rotary{backend.upload(bells(random, cols), 2), 500, 1.25F};
          backend.rotate(qkv, shape, backend.rotary_table(layout, rotary), pairing,
                         cols == 38 ? Turn::back : Turn::forward);
          return backend.download<float>(qkv);
        });
      }
      compare("loss", 1e-5, [&](Backend& backend, Random& random) {
        const Tensor losses = backend.allocate(DType::float32, 2, 1);
        const Tensor logits = backend.upload(bells(random, 2L * cols, 10), 2);
        backend.cross_entropy(logits, backend.upload(std::vector{0, cols - 1}), losses,
                              cols == 38 ? 0 : 3);
        Floats both = backend.download<float>(logits);
        for (const float loss : backend.download<float>(losses)) both.push_back(loss);
        return both;
      });
    }
  }

  // Two sequences on interleaved pages grow by uneven steps, across pages and segments.
  void check_attention(const AttentionShape& shape, Compute compute, const Scoring& rules,
                       bool with_slopes = false) {
    const bool fast = compute == Compute::fast;
    compare(fast ? "attention: fast" : "attention: exact", fast ? 2e-2 : 5e-5,
            [&](Backend& backend, Random& random) {
              constexpr int kPages = 10;
              Scoring scoring = rules;
              scoring.scale = 2 / std::sqrt(static_cast<float>(shape.head_dim));
              if (with_slopes) scoring.slopes = backend.upload(bells(random, shape.heads, 0.1F));
              const auto cache = backend.make_cache(shape, compute, 2 * kPages);
              std::vector<std::int32_t> pages(2 * kPages);
              for (int i = 0; i < 2 * kPages; ++i)
                pages[i] = (kPages - 1 - i % kPages) * 2 + i / kPages;
              std::vector<std::array<int, 2>> steps{{35, 1}, {100, 2}, {1, 1}};
              if (thorough_) steps.insert(steps.end(), {{119, 5}, {1, 0}, {1, 0}, {3, 0}, {2, 31}});
              std::array<int, 2> lengths{};
              Floats all;
              for (const auto& step : steps) {
                std::vector<std::int32_t> positions;
                std::vector<SequenceRows> sequences;
                for (int s = 0; s < 2 && step[s] > 0; ++s) {
                  sequences.push_back({static_cast<int>(positions.size()), step[s], s * kPages});
                  for (int i = 0; i < step[s]; ++i) positions.push_back(lengths[s]++);
                }
                const BatchLayout layout{backend.upload(positions),
                                         backend.allocate(DType::int32, std::ssize(sequences), 3),
                                         backend.upload(pages)};
                backend.write(layout.sequences, sequences.data());
                const std::int64_t tokens = std::ssize(positions);
                const Tensor qkv =
                    backend.upload(bells(random, tokens * shape.qkv_width()), tokens);
                const Floats y =
                    backend.download<float>(backend.attention(qkv, *cache, layout, scoring));
                all.insert(all.end(), y.begin(), y.end());
              }
              return all;
            });
  }

  void check_sampling() {
    const std::vector<Sampling> settings{
        {},
        {.repetition_penalty = 3},
        {.temperature = 1},
        {.temperature = 1e-30F, .top_p = 0.9F},
        {.temperature = 2, .top_k = 7},
        {.temperature = 2, .top_p = 0.6F},
        {.temperature = 2, .top_p = 0},
        {.temperature = 3, .min_p = 0.2F},
        {.repetition_penalty = 1.5F, .temperature = 2, .top_k = 40, .top_p = 0.8F, .min_p = 0.1F}};
    for (const int vocabulary : {5, 1003}) {
      compare("sampling", 0, [&](Backend& backend, Random& random) {
        std::vector<TokenId> history(vocabulary / 2);
        for (TokenId& id : history) id = static_cast<TokenId>(random.below(vocabulary));
        std::vector<Draw> draws;
        for (size_t i = 0; i < settings.size() * (thorough_ ? 20 : 2); ++i) {
          draws.push_back({settings[i % settings.size()], history});
          draws.back().sampling.seed = i;
        }
        Floats logits = bells(random, std::ssize(draws) * vocabulary, 3);
        logits[1] = -HUGE_VALF;
        logits.back() = NAN;
        const auto ids = backend.download<TokenId>(
            backend.sample(backend.upload(logits, std::ssize(draws)), draws));
        return Floats(ids.begin(), ids.end());
      });
    }
  }

  Backend& backend_;
  ReferenceBackend reference_;
  bool thorough_;
  std::uint64_t seed_ = 0;
  ConformanceReport report_;
};

}  // namespace

ConformanceReport check_conformance(Backend& backend, Effort effort) {
  return Suite(backend, effort).run();
}

}  // namespace kbit
