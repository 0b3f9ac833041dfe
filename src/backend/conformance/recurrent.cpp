// Checks of the recurrent operations and of the gates.
#include "backend/conformance/checks.h"

namespace kbit::conformance {
namespace {

constexpr std::int64_t kStateOffset = 5;

RecurrentState recurrent_batch(Backend& backend, const std::vector<RecurrentRows>& sequences,
                               const std::vector<std::int32_t>& saves = {},
                               const Tensor& slots = {}) {
  const Tensor rows = backend.allocate(DType::int32, std::ssize(sequences), 3);
  backend.write(rows, sequences.data());
  return {rows, saves.empty() ? Tensor() : backend.upload(saves), slots, kStateOffset};
}

/// Runs `forward(tokens, state)` on three batches. The layout of a slot is the back end's own, so
/// the later batches show whether the earlier ones saved the right states: in place, in the middle
/// of a sequence, and after fewer tokens than a convolution remembers.
Floats through_slots(Backend& backend, std::int64_t floats, int length,
                     const std::function<Tensor(int, const RecurrentState&)>& forward) {
  const Tensor slots = backend.allocate(DType::float32, 5, kStateOffset + floats);
  std::vector<std::int32_t> saves(1 + length, kNoSlot);
  saves[0] = 0;
  saves[length / 2] = 1;
  saves[length] = 2;
  return joined(
      {forward(1 + length,
               recurrent_batch(backend, {{0, 1, kNoSlot}, {1, length, kNoSlot}}, saves, slots)),
       forward(5,
               recurrent_batch(backend, {{0, 1, 0}, {1, 2, 1}, {3, 2, 2}}, {0, 1, 3, 4, 2}, slots)),
       forward(5, recurrent_batch(backend, {{0, 1, 0}, {1, 1, 1}, {2, 1, 2}, {3, 1, 3}, {4, 1, 4}},
                                  std::vector(5, kNoSlot), slots))});
}

Tensor whole_sequences(Backend& backend, int length) {
  return recurrent_batch(backend, {{0, 2, kNoSlot}, {2, length, kNoSlot}}).sequences;
}

void check_conv(Checks& checks, int taps, int channels, bool with_bias_and_silu) {
  const auto make_params = [&](Backend& backend, Random& random) {
    const Tensor weight = random_tensor(backend, random, taps, channels, 0.5F);
    if (!with_bias_and_silu) return ConvParams{weight};
    return ConvParams{weight, random_tensor(backend, random, 1, channels), true};
  };
  checks.compare("convolution", kFloat32Limit, [&](Backend& backend, Random& random) {
    const ConvParams params = make_params(backend, random);
    return through_slots(backend, conv_state_floats(taps, channels), 20,
                         [&](int tokens, const RecurrentState& state) {
                           const Tensor x = random_tensor(backend, random, tokens, channels);
                           return backend.causal_conv(x, params, state);
                         });
  });
  checks.compare("convolution, backward", kFloat32Limit, [&](Backend& backend, Random& random) {
    const ConvParams params = make_params(backend, random);
    const Tensor x = random_tensor(backend, random, 72, channels);
    const Tensor dy = random_tensor(backend, random, 72, channels);
    return joined({backend.causal_conv_backward(x, params, whole_sequences(backend, 70), dy)});
  });
}

void check_scan(Checks& checks, const ScanShape& shape, bool delta_rule) {
  const int length = checks.thorough ? 70 : 35;
  const auto make_params = [&](Backend& backend, Random& random) {
    // The heads range from remembering hundreds of tokens to forgetting at once.
    Floats log_rates(shape.heads);
    for (int head = 0; head < shape.heads; ++head)
      log_rates[head] = 8.0F * head / (shape.heads - 1) - 5;
    ScanParams params{shape, delta_rule, backend.upload(log_rates),
                      random_tensor(backend, random, 1, shape.heads)};
    if (delta_rule) return params;
    params.skip = random_tensor(backend, random, 1, shape.heads);
    params.min_step = 0.2F;
    params.max_step = 1.5F;
    return params;
  };
  const std::string name = delta_rule ? "delta rule scan" : "Mamba-2 scan";
  checks.compare(name, {1e-5, 4e-5}, [&](Backend& backend, Random& random) {
    const ScanParams params = make_params(backend, random);
    return through_slots(
        backend, shape.state_floats(), length, [&](int tokens, const RecurrentState& state) {
          const Tensor qkv = random_tensor(backend, random, tokens, shape.qkv_width());
          const Tensor gates = random_tensor(backend, random, tokens, params.gate_width());
          return backend.scan(qkv, gates, params, state);
        });
  });
  checks.compare(name + ", backward", {1e-4, 2e-4}, [&](Backend& backend, Random& random) {
    const ScanParams params = make_params(backend, random);
    const Tensor qkv = random_tensor(backend, random, 2 + length, shape.qkv_width());
    const Tensor gates = random_tensor(backend, random, qkv.rows(), params.gate_width());
    const Tensor dy = random_tensor(backend, random, qkv.rows(), shape.value_width());
    const auto [d_qkv, d_gates] =
        backend.scan_backward(qkv, gates, params, whole_sequences(backend, length), dy);
    return joined({d_qkv, d_gates});
  });
}

void check_gate(Checks& checks, Activation activation, int gate_cols) {
  checks.compare("gate", kFloat32Limit, [&](Backend& backend, Random& random) {
    const Tensor x = random_tensor(backend, random, 3, 75);
    const Tensor gates = random_tensor(backend, random, 3, gate_cols);
    const auto [dx, d_gates] =
        backend.gate_backward(x, gates, activation, random_tensor(backend, random, 3, 75));
    return joined({backend.gate(x, gates, activation), dx, d_gates});
  });
}

}  // namespace

void check_recurrent(Checks& checks) {
  check_conv(checks, 4, 150, true);
  check_scan(checks, {.heads = 4, .key_heads = 2, .key_dim = 16, .value_dim = 64}, true);
  check_scan(checks, {.heads = 3, .key_heads = 1, .key_dim = 12, .value_dim = 20}, false);
  check_gate(checks, Activation::sigmoid, 75);
  check_gate(checks, Activation::sigmoid, 3);
  checks.compare("gather columns", 0, [](Backend& backend, Random& random) {
    const Tensor columns = backend.upload(std::vector<std::int32_t>{4, -1, 0, 1, 6});
    const Tensor y = backend.gather_columns(random_tensor(backend, random, 3, 7), columns);
    return joined({y, backend.gather_columns_backward(y, columns, 7)});
  });
  if (!checks.thorough) return;
  check_conv(checks, 7, 64, false);
  check_scan(checks, {.heads = 2, .key_heads = 2, .key_dim = 128, .value_dim = 128}, true);
  check_scan(checks, {.heads = 2, .key_heads = 1, .key_dim = 133, .value_dim = 70}, true);
  check_scan(checks, {.heads = 2, .key_heads = 2, .key_dim = 128, .value_dim = 64}, false);
  for (const Activation activation :
       {Activation::none, Activation::silu, Activation::gelu, Activation::relu2}) {
    check_gate(checks, activation, 75);
    check_gate(checks, activation, 1);
  }
}

}  // namespace kbit::conformance
