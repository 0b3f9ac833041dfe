// The arguments of the kernels in causal_conv.cu and scan.cu. backend/recurrent.h has the formulas.
//
// A convolution's state is [taps - 1][channels], and a head's state S is stored as its transpose.
// The columns of S are independent, so kScanLanes threads keep one column in registers while they
// go through a sequence's tokens.
//
// The backward pass of the scan stores no states. With u = βe, and D the gradient of S, it sweeps
// the sequence four times:
//
//   forwards by columns     e = v - (decay · S)ᵀk
//   backwards by columns    D += q · dyᵀ,  du = Dᵀk,  D = decay · (D - k · (β · du)ᵀ)
//   forwards by rows        dk₁ = -β · (decay · S) · du,  dq = S · dy
//   backwards by rows       dk₂ = D · u
//
// Once u and du are known, the rows of S and D are independent too, so no sweep sums across thread
// groups. The gradient of a log decay is the sum of q · dq + k · (dk₁ - dk₂) over its token and all
// later ones. Without the delta rule, e = v, and dk₁ and the term in du vanish.
#pragma once

#include <cstdint>

#include "backend/recurrent.h"

namespace kbit::cuda {

/// A RecurrentState on the device.
struct StateSlots {
  const RecurrentRows* sequences;
  const std::int32_t* saves;
  /// The operation's state in slot 0, and the floats from one slot to the next.
  float* slots;
  std::int64_t slot_step;
  int sequence_count;
};

struct ConvInput {
  const float* x;
  const float* weight;
  const float* bias;
  StateSlots states;
  int tokens;
  int channels;
  int taps;
};

/// Grid: a thread for each value of `y`.
struct Convolve {
  ConvInput input;
  float* y;
  /// If present, `y` is this times the activation's derivative, instead of the activation.
  const float* dy;
  Activation activation;
  /// Reads the later tokens instead of the earlier ones, which gives the input's gradient.
  bool is_reversed;
};

/// Grid: a thread for each channel in x, and a sequence in y.
struct SaveConvStates {
  ConvInput input;
};

inline constexpr int kScanLanes = 8;
/// The sweeps' variants are the values that a thread holds.
inline constexpr int kScanSmall = 4;
inline constexpr int kScanMedium = 16;
inline constexpr int kScanLarge = 32;

struct ScanCoefficients {
  float decay;
  float beta;
  /// The derivative of the time step by its gate.
  float step_slope;
};

struct ScanInput {
  const float* qkv;
  /// [tokens][key heads][query, key][key_dim], as the recurrence takes them.
  float* query_key;
  /// [tokens][heads]
  ScanCoefficients* coefficients;
  const float* log_rate;
  const float* skip;
  StateSlots states;
  ScanShape shape;
  int tokens;
  bool delta_rule;
};

/// Fills `query_key` and `coefficients`. Grid: a warp for each head of each token.
struct PrepareScan {
  ScanInput input;
  const float* gates;
  const float* step_bias;
  float min_step;
  float max_step;
};

/// Grid: kScanLanes threads for each column in x, a head in y, and a sequence in z.
struct ScanColumns {
  ScanInput input;
  /// Each is [tokens][heads][value_dim], or null.
  float* y;
  float* errors;
};

struct ScanGradients {
  /// Each is [tokens][heads][value_dim].
  const float* dy;
  const float* errors;
  float* du;
  /// [tokens][heads][dq, dk₁, dk₂][key_dim]
  float* by_head;
  float* d_qkv;
  float* d_gates;
};

/// Grid: as ScanColumns.
struct ScanColumnsBackward {
  ScanInput input;
  ScanGradients gradients;
};

/// Grid: as ScanColumns, with the rows of S in x.
struct ScanRowsBackward {
  ScanInput input;
  ScanGradients gradients;
};

/// Writes the gradients of the gates and values. Grid: a warp for each head in x, and a sequence in
/// y.
struct ScanGatesBackward {
  ScanInput input;
  ScanGradients gradients;
};

/// Writes the gradients of the queries and keys. Grid: a warp for each of them.
struct ScanQueryKeyBackward {
  ScanInput input;
  ScanGradients gradients;
};

}  // namespace kbit::cuda
