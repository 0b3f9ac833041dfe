// The arguments of the recurrent operations, which device code includes too.
#pragma once

#include <cstdint>

#include "backend/activation.h"
#include "backend/tensor.h"

namespace kbit {

/// Stands for no slot: the zero state at a sequence's start, or a state that is not saved.
inline constexpr std::int32_t kNoSlot = -1;

/// One row of RecurrentState::sequences.
struct RecurrentRows {
  /// The sequence's new tokens are these rows of the batch.
  std::int32_t first_row;
  std::int32_t rows;
  /// The slot that holds the state before the first of them, or kNoSlot.
  std::int32_t slot;
};

/// Where an operation reads and writes the recurrent states of a ragged batch. A sequence may save
/// into the slot that it started from, unless another sequence of the batch reads that slot.
struct RecurrentState {
  /// [sequences, 3] int32, each row a RecurrentRows, in the order of the batch.
  Tensor sequences;
  /// [tokens, 1] int32: the slot that receives the state after each token, or kNoSlot. A slot is
  /// named at most once.
  Tensor saves;
  /// [slots, floats]. It may be absent if no slot is named, as in training.
  Tensor slots;
  /// The operation's state starts at this column of a slot. Its layout is the back end's own.
  std::int64_t first = 0;

  /// The same slots, for an operation whose state follows `floats` values of another's.
  RecurrentState after(std::int64_t floats) const {
    return {sequences, saves, slots, first + floats};
  }
};

/// A depthwise causal convolution, with zeros before a sequence's start:
///
///   y[t, c] = activation(bias[c] + Σ_j weight[j, c] * x[t - taps + 1 + j, c])
struct ConvParams {
  /// [taps, channels], which is the transpose of what checkpoints store.
  Tensor weight;
  /// [1, channels], or absent.
  Tensor bias;
  bool silu = false;

  Activation activation() const { return silu ? Activation::silu : Activation::none; }
};

inline constexpr int kMaxConvTaps = 16;

/// The floats of a convolution's state, which is its last `taps - 1` inputs.
constexpr std::int64_t conv_state_floats(std::int64_t taps, std::int64_t channels) {
  return (taps - 1) * channels;
}

/// A row of queries, keys and values holds `key_heads`, `key_heads` and `heads` heads, in that
/// order. Each value head has a state S of [key_dim, value_dim].
struct ScanShape {
  int heads = 0;
  /// Divides `heads`. Value head h reads query and key head `h / (heads / key_heads)`.
  int key_heads = 0;
  int key_dim = 0;
  int value_dim = 0;

  constexpr std::int64_t key_width() const { return std::int64_t{key_heads} * key_dim; }
  constexpr std::int64_t value_width() const { return std::int64_t{heads} * value_dim; }
  constexpr std::int64_t qkv_width() const { return 2 * key_width() + value_width(); }
  constexpr std::int64_t head_floats() const { return std::int64_t{key_dim} * value_dim; }
  constexpr std::int64_t state_floats() const { return heads * head_floats(); }
  /// Where a value head's query, key and value start in a row.
  constexpr std::int64_t query_column(int head) const {
    return head / (heads / key_heads) * key_dim;
  }
  constexpr std::int64_t key_column(int head) const { return key_width() + query_column(head); }
  constexpr std::int64_t value_column(int head) const { return 2 * key_width() + head * value_dim; }
  bool operator==(const ScanShape&) const = default;
};

/// The linear recurrence of gated DeltaNet (Yang et al. 2024) and Mamba-2 (Dao and Gu 2024). For
/// each head and token, with the time step Δ = clamp(softplus(a + step_bias)):
///
///   S = exp(-exp(log_rate) * Δ) * S      S += k * (β * e)ᵀ      y = Sᵀq + skip * v
///
/// Under the delta rule, q and k are first scaled to lengths of 1 / sqrt(key_dim) and 1,
/// e = v - Sᵀk, β = sigmoid(b), and a token's gates are [b of each head, a of each head].
/// Without it (Mamba-2, where q, k and v are called C, B and x), e = v, β = Δ, and they are [a].
struct ScanParams {
  ScanShape shape;
  bool delta_rule = false;
  /// `A_log`, `dt_bias` and `D`: one value for each head, in any shape. `skip` may be absent.
  Tensor log_rate;
  Tensor step_bias;
  Tensor skip;
  /// The bounds of Δ.
  float min_step = 0;
  float max_step = __builtin_huge_valf();

  std::int64_t gate_width() const { return std::int64_t{delta_rule ? 2 : 1} * shape.heads; }
};

/// Added to the squared length of a query or key before it is scaled, under the delta rule.
inline constexpr float kScanEpsilon = 1e-6F;

}  // namespace kbit
