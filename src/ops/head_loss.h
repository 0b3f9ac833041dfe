// The cross-entropy of the LM head's logits, or their divergence from a teacher's. The logits are
// computed for a chunk of rows at a time.
#pragma once

#include <cstdint>
#include <functional>

#include "backend/backend.h"
#include "ops/tape.h"

namespace kbit::ops {

/// Computes the logits of a chunk of hidden states, which starts at `first_row`.
using HeadFunction = std::function<Value(Tape&, const Value& hidden, std::int64_t first_row)>;

/// Computes a teacher's logits for `count` rows from `first_row` on.
using TeacherLogits = std::function<Tensor(std::int64_t first_row, std::int64_t count)>;

struct HeadLoss {
  /// [rows, 1]
  Tensor targets;
  std::int64_t chunk_rows = 0;
  /// The logits are divided by it.
  float temperature = 1;
  /// Whether the result has the entropy and the mean logit too. See Backend::cross_entropy.
  bool has_statistics = false;
  /// The gradient is that of `weight` times the losses' sum, and 0 asks for none. If `row_weights`
  /// [rows, 1] is present, it multiplies each row's loss too.
  float weight = 0;
  Tensor row_weights;
  /// If this is set, the loss is Backend::divergence with this `beta`, and has no targets.
  TeacherLogits teacher;
  float beta = 1;
};

struct HeadLossResult {
  /// As Backend::cross_entropy or Backend::divergence writes them.
  Tensor losses;
  /// Absent unless a gradient was asked for, and `hidden` needs one.
  Tensor d_hidden;
};

/// Runs the backward pass of `head` at once, which adds to the gradients of its adapter.
HeadLossResult head_losses(const Tape& tape, const Value& hidden, const HeadFunction& head,
                           const HeadLoss& loss);
/// As `head_losses`, through Backend::head_loss. It takes no `row_weights` and no teacher.
HeadLossResult fused_head_losses(const Tensor& hidden, const LmHead& head, const HeadLoss& loss);

}  // namespace kbit::ops
