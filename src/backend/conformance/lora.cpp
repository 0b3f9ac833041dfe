// Checks of the LoRA kernels, alone and fused with their base matmuls.
#include <array>

#include "backend/conformance/checks.h"

namespace kbit::conformance {
namespace {

/// Backend::lora_linear, from the kernels that it stands for.
Tensor unfused(const Tensor& x, std::span<const Weights> group, std::span<const LoraFactors> terms,
               const LinearOptions& options, LinearBackward& backward) {
  Backend& backend = x.backend();
  const Tensor input = options.norm != nullptr ? backend.normalize(x, *options.norm) : x;
  const Tensor y = backend.linear(input, group, {});
  const auto gemm = [&backend](const View& a, const View& b, float factor) {
    Tensor c = backend.temporary(DType::float32, a.rows, b.cols);
    backend.matmul(a, b, factor, c, Into::replace);
    return c;
  };
  const auto dropped = [&backend](const Tensor& values, const LoraFactors& term) {
    return backend.dropout(values, term.dropout, term.dropout_key);
  };
  const auto middle = [=](const LoraFactors& term) {
    return gemm(dropped(input, term), View(term.a).transposed(), 1);
  };
  for (const LoraFactors& term : terms) {
    backend.matmul(middle(term), View(term.b).transposed(), term.scale,
                   {y, term.column, term.b.rows()}, Into::add);
  }
  backward = [=, &backend](const Tensor& dy, const Tensor& dx, Into into) {
    const Tensor d = backend.activate_backward(y, options, dy);
    const Tensor d_input = backend.temporary(DType::float32, x.rows(), x.cols());
    backend.linear_backward(d, group, d_input, Into::replace);
    for (const LoraFactors& term : terms) {
      const View own(d, term.column, term.b.rows());
      const Tensor d_middle = gemm(own, term.b, term.scale);
      backend.matmul(own.transposed(), middle(term), term.scale, term.b_gradient, Into::add);
      backend.matmul(View(d_middle).transposed(), dropped(input, term), 1, term.a_gradient,
                     Into::add);
      backend.copy(dropped(gemm(d_middle, term.a, 1), term), d_input, Into::add);
    }
    backend.copy(
        options.norm != nullptr ? backend.normalize_backward(x, *options.norm, d_input) : d_input,
        dx, into);
  };
  return backend.scale_add(backend.activate(y, options), 1, options.residual);
}

struct FusedCase {
  const char* name = "fused LoRA";
  int tokens;
  int cols = 128;
  /// The rank of the first of the two terms.
  int rank;
  bool gated;
  bool has_bias = !gated;
  float dropout = 0;
  bool trains = true;
  /// A factor on the number of rows of every matrix.
  int height = 1;
  Limit limit{0.1, 0.09, 0.07};
  /// The scheme of the last matrix, and that of the others.
  QuantScheme last_scheme = kNf4;
  QuantScheme scheme = kNf4;
};

/// Long cases have more values, so their worst error is larger.
const Limit kLongLimit{0.16, 0.13, 0.09};

void check_unfused(Checks& checks) {
  for (const int cols : {5, 72}) {
    checks.compare("gather, scatter and dropout", 1e-6, [&](Backend& backend, Random& random) {
      const Tensor table = random_tensor(backend, random, 7, cols);
      std::vector<std::int32_t> picks(40);
      for (std::int32_t& pick : picks) pick = static_cast<std::int32_t>(random.below(6));
      const Tensor indices = backend.upload(picks);
      const Tensor rows = backend.dropout(backend.gather_rows(table, indices), 0.3F, 5);
      backend.scatter_add_rows(backend.multiply(rows, table.slice(2, 1)), indices, table);
      const Tensor flipped = random_tensor(backend, random, cols, 17);
      backend.copy(View(table).transposed(), {flipped, 1, 7}, Into::add);
      backend.copy(View(table).transposed(), {flipped, 9, 7}, Into::replace);
      backend.clear(table.slice(1, 2));
      return joined({table, flipped});
    });
  }
}

/// Two adapters, of which the second leaves a member alone, and a row between them without any.
void check_multi_lora(Checks& checks, int tokens, bool gated) {
  constexpr int kCols = 76;
  checks.compare("multi-LoRA", {4e-6, 4e-5}, [&](Backend& backend, Random& random) {
    std::vector<Weights> group;
    for (const int rows : gated ? std::vector{200, 200} : std::vector{150, 20, 9}) {
      const MatrixFormat format{rows, kCols, DType::float32};
      group.push_back({make_matrix(backend, format, random_normal(random, rows * kCols, 0.1F)),
                       random_tensor(backend, random, 1, rows)});
    }
    std::vector<PackedLora> factors;
    std::vector<LoraSegment> updates;
    factors.reserve(2 * group.size());
    const int half = tokens / 2;
    for (const auto [first_part, rank, first_row, rows] :
         {std::array{0, 16, 0, half}, {1, 5, half + 1, tokens - half - 1}}) {
      for (int part = first_part; part < std::ssize(group); ++part) {
        const Tensor a = random_tensor(backend, random, rank, kCols, 0.1F);
        factors.push_back(backend.pack_lora(
            a, random_tensor(backend, random, group[part].matrix->rows(), rank, 0.1F), 2));
        updates.push_back({&factors.back(), part, first_row, rows});
      }
    }
    const Norm norm{random_tensor(backend, random, 1, kCols), 1e-5F};
    const LinearOptions options{
        .norm = gated ? &norm : nullptr,
        .activation = gated ? Activation::silu : Activation::none,
        .gated = gated,
        .residual = random_tensor(backend, random, tokens, gated ? 200 : 179)};
    const Tensor x = random_tensor(backend, random, tokens, kCols);
    return backend.download<float>(backend.multi_lora_linear(x, group, updates, options));
  });
}

/// A decode step of more adapters than one GPU launch takes, of several ranks.
void check_many_loras(Checks& checks, int adapters, bool layer_norm) {
  constexpr int kCols = 128;
  constexpr int kRows = 48;
  checks.compare("multi-LoRA: fast", {0.055, 0.05, 0.015}, [&](Backend& backend, Random& random) {
    const MatrixFormat format{
        .rows = kRows, .cols = kCols, .scheme = kNf4, .compute = Compute::fast};
    const auto weights = [&] {
      return Weights{make_matrix(backend, format, random_normal(random, kRows * kCols, 0.1F))};
    };
    const std::array group{weights(), weights()};
    std::vector<PackedLora> factors(adapters);
    std::vector<LoraSegment> updates;
    for (int i = 0; i < adapters; ++i) {
      const Tensor a = random_tensor(backend, random, 1 + i, kCols, 0.1F);
      factors[i] = backend.pack_lora(a, random_tensor(backend, random, kRows, 1 + i, 0.2F), 2);
      updates.push_back({&factors[i], i % 2, 1 + i, 1});
    }
    const Norm norm{random_tensor(backend, random, 1, kCols), 1e-5F,
                    layer_norm ? random_tensor(backend, random, 1, kCols) : Tensor()};
    const Tensor x = random_tensor(backend, random, adapters + 2, kCols, 3);
    return backend.download<float>(backend.multi_lora_linear(x, group, updates, {.norm = &norm}));
  });
}

void check_fused_lora(Checks& checks, const FusedCase& shape) {
  const int tokens = shape.tokens;
  const int cols = shape.cols;
  const bool gated = shape.gated;
  checks.compare(shape.name, shape.limit, [&](Backend& backend, Random& random) {
    std::vector<Weights> group;
    const int split = (gated ? 96 : 80) * shape.height;
    const int rest = (gated ? 96 : 48) * shape.height;
    for (const int rows :
         gated ? std::vector{split, rest} : std::vector{split, rest / 2, rest / 2}) {
      const bool is_last = std::ssize(group) == (gated ? 1 : 2);
      const MatrixFormat format{.rows = rows,
                                .cols = cols,
                                .scheme = is_last ? shape.last_scheme : shape.scheme,
                                .compute = Compute::fast};
      group.push_back({make_matrix(backend, format, random_normal(random, rows * cols, 0.05F)),
                       shape.has_bias ? random_tensor(backend, random, 1, rows) : Tensor()});
    }
    // The second term covers two matrices, unless there is a gate.
    std::vector<LoraFactors> terms;
    std::vector<Tensor> results;
    for (const auto [column, rows, rank] :
         {std::array{0, split, shape.rank}, {split, rest, gated ? 3 : 8}}) {
      terms.push_back({random_tensor(backend, random, rank, cols, 0.1F),
                       random_tensor(backend, random, rows, rank, 0.1F), 2, shape.dropout,
                       random.bits(), column, random_tensor(backend, random, rank, cols),
                       random_tensor(backend, random, rows, rank)});
      results.insert(results.end(), {terms.back().a_gradient, terms.back().b_gradient});
    }
    const int width = gated ? split : split + rest;
    const Norm norm{random_tensor(backend, random, 1, cols), 1e-5F};
    const LinearOptions options{.norm = gated ? &norm : nullptr,
                                .activation = gated ? Activation::silu : Activation::none,
                                .gated = gated,
                                .residual = random_tensor(backend, random, tokens, width)};
    const Tensor x = random_tensor(backend, random, tokens, cols);
    LinearBackward backward;
    const Tensor y =
        backend.fuses_lora(group, shape.rank, false)
            ? backend.lora_linear(x, group, terms, options, shape.trains ? &backward : nullptr)
            : unfused(x, group, terms, options, backward);
    if (!shape.trains) return backend.download<float>(y);
    const Tensor dx = random_tensor(backend, random, tokens, cols);
    backward(random_tensor(backend, random, tokens, width), dx,
             shape.dropout == 0 ? Into::add : Into::replace);
    results.insert(results.end(), {y, dx});
    return joined(results);
  });
}

void check_fused_lora_on_mixed_schemes(Checks& checks, bool gated) {
  for (const bool trains : {false, true}) {
    check_fused_lora(checks,
                     {.name = "fused LoRA: mixed schemes",
                      .tokens = trains ? 19 : 3,
                      .cols = 256,
                      .rank = 8,
                      .gated = gated,
                      .trains = trains,
                      .limit = kLongLimit,
                      .last_scheme = checkpoint_scheme(gated ? "GPTQ with desc_act" : "Q6_K"),
                      .scheme = checkpoint_scheme("Q4_K")});
  }
}

}  // namespace

void check_lora(Checks& checks) {
  check_unfused(checks);
  if (checks.thorough) check_many_loras(checks, 2, true);
  for (const bool gated : {false, true}) {
    const int rank = gated ? 16 : 5;
    for (const float dropout : {0.0F, 0.25F})
      check_fused_lora(checks, {.tokens = 19, .rank = rank, .gated = gated, .dropout = dropout});
    check_fused_lora(checks,
                     {.tokens = gated ? 3 : 19, .rank = rank, .gated = gated, .trains = false});
    check_multi_lora(checks, gated ? 4 : 41, gated);
    check_many_loras(checks, gated ? 2 : 11, false);
    if (!checks.thorough) continue;
    check_multi_lora(checks, gated ? 230 : 3, gated);
    check_fused_lora_on_mixed_schemes(checks, gated);
    check_fused_lora(checks, {.name = "long fused LoRA",
                              .tokens = gated ? 77 : 197,
                              .cols = 96,
                              .rank = gated ? 33 : rank,
                              .gated = gated,
                              .has_bias = true,
                              .dropout = gated ? 0.25F : 0,
                              .limit = kLongLimit});
    // This case has several K-blocks of inputs and of outputs, and short last ones.
    check_fused_lora(checks, {.name = "long fused LoRA",
                              .tokens = 31,
                              .cols = 320,
                              .rank = rank,
                              .gated = gated,
                              .dropout = gated ? 0 : 0.25F,
                              .height = 7,
                              .limit = kLongLimit});
  }
}

}  // namespace kbit::conformance
