// The operations that layers are made of. Each runs on the device of its input, so that no layer
// sees one, and records its backward step if the tape traces an input. backend.h says what they
// compute. Weights and norms are frozen; whatever is trained comes as a Value.
#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "dist/group.h"
#include "ops/tape.h"

namespace kbit::ops {

// Arithmetic (arithmetic.cpp).

/// x * factor + other, which may be absent, or one row for all.
Value scale_add(Tape& tape, const Value& x, float factor, const Value& other = {});
/// Multiplies every row of `x` by `row`, element by element.
Value scale_columns(Tape& tape, const Value& x, const Value& row);
/// x · matrixᵀ
Value project(Tape& tape, const Value& x, const Value& matrix);
Value transpose(Tape& tape, const Value& x);
Value gather_rows(Tape& tape, const Value& table, const Tensor& indices);
/// Side by side, and one below the other.
Value concat_columns(Tape& tape, std::span<const Value> parts);
Value concat_rows(Tape& tape, std::span<const Value> parts);
/// In place: column i of `part` takes the place of `columns[i]`, if `whole` has such a column.
Value replace_columns(Tape& tape, const Value& whole, const Value& part,
                      std::span<const std::int64_t> columns);
Value dropout(Tape& tape, const Value& x, float share, std::uint64_t key);
/// [1, cols]. Has no backward step.
Tensor column_sums(const Tensor& x);

// Between ranks (collectives.cpp).

/// In place.
Value all_reduce_sum(Tape& tape, Value x, Group& ranks);
/// The ranks' `x` side by side. All ranks must give the result the same gradient, and it counts
/// once.
Value all_gather_columns(Tape& tape, const Value& x, std::span<const std::int64_t> widths,
                         Group& ranks);

inline constexpr std::int64_t kScaleColumns = 8;
/// LLM.int8 rounds a token by its largest value that is no outlier, which another rank may have. So
/// a rank's matrix ends in `kScaleColumns` columns of zeros, and this adds as many to its input,
/// with that value among them. Any back end's kernel then rounds as it would on one rank.
Value with_shared_int8_scale(Tape& tape, const Value& x, float threshold, Group& ranks);

// The parts of a layer (layers.cpp).

Value normalize(Tape& tape, const Value& x, const Norm& norm);
Value linear(Tape& tape, const Value& x, std::span<const Weights> group);
Value activate(Tape& tape, const Value& y, const LinearOptions& options);
void qk_norm(Tape& tape, Value& qkv, const AttentionShape& shape, const Norm& queries,
             const Norm& keys);
void apply_rope(Tape& tape, Value& qkv, const AttentionShape& shape, const Tensor& table,
                RopeStyle style);
Value attention(Tape& tape, const Value& qkv, KvCache& cache, const BatchLayout& layout,
                const AttentionParams& params);

struct TopK {
  Tensor experts;
  Value weights;
};
TopK moe_route(Tape& tape, const Value& logits, int top_k, bool renormalize);
Value moe_combine(Tape& tape, const Value& y, const Value& weights, const Value& residual);

/// Runs `block` keeping only its input, and again when the tape rewinds.
Value checkpoint(Tape& tape, const Value& x,
                 const std::function<Value(Tape&, const Value&)>& block);

/// The loss of each row of `hidden`, with the logits that `head` makes of a few rows at a time. If
/// the tape is on, this is where gradients start: those of `weight` times the sum of the losses.
Tensor head_losses(Tape& tape, const Value& hidden, const Tensor& targets, float weight,
                   std::int64_t chunk_rows,
                   const std::function<Value(Tape&, const Value&, std::int64_t first_row)>& head);
/// The same by Backend::head_loss, where `hidden` is traced and `weight` is not 0.
Tensor frozen_head_losses(const Value& hidden, const LmHead& head, const Tensor& targets,
                          float weight, std::int64_t chunk_rows);

// Adapters (low_rank.cpp).

/// scale * dropout(x) · aᵀ · bᵀ, for the columns of a result from `column` on.
struct LoraTerm {
  Value a;
  Value b;
  /// If present, they take the place of `a` and `b` in the forward pass.
  Tensor a_transposed;
  Tensor b_transposed;
  float scale;
  float dropout;
  std::uint64_t dropout_key;
  std::int64_t column;
};
void add_lora(Tape& tape, Value& y, const Value& x, std::span<const LoraTerm> terms);
/// `linear`, its terms and its options in one kernel, for a group that the back end fuses.
Value lora_linear(Tape& tape, const Value& x, std::span<const Weights> group,
                  std::span<const LoraTerm> terms, LinearOptions options, const Value& residual);

}  // namespace kbit::ops
