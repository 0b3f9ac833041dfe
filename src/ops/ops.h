// The differentiable operations that layers are made of. Each runs on the device of its input, so
// that no layer sees a device, and records its backward pass if an input needs a gradient. The
// headers in backend/ops/ say what they compute. Base weights and norms are frozen: whatever is
// trained comes as a Value. Linear layers are in ops/linear.h.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "backend/backend.h"
#include "dist/group.h"
#include "ops/adapter.h"
#include "ops/tape.h"
#include "ops/unshared.h"

namespace kbit::ops {

// Arithmetic (arithmetic.cpp).

/// x * factor + other. `other` may be absent, or one row that is broadcast.
Value scale_add(Tape& tape, const Value& x, float factor, const Value& other = {});
/// Multiplies every row of `x` by `row`, element by element.
Value scale_columns(Tape& tape, const Value& x, const Value& row);
/// The dense matmul x · matrixᵀ.
Value project(Tape& tape, const Value& x, const Value& matrix);
Value transpose(Tape& tape, const Value& x);
/// The same elements in rows of `cols` values, without a copy. A norm of each head is a norm of
/// such rows.
Value reshape(Tape& tape, const Value& x, std::int64_t cols);
Value gate(Tape& tape, const Value& x, const Value& gates, Activation activation);
Value gather_columns(Tape& tape, const Value& x, const Tensor& columns);
Value gather_rows(Tape& tape, const Value& table, const Tensor& indices);
/// The inverse of `gather_rows` for distinct indices. The result has `rows` rows, and those that no
/// index names are zero.
Value scatter_rows(Tape& tape, const Value& x, const Tensor& indices, std::int64_t rows);
/// A copy of `count` columns.
Value slice_columns(Tape& tape, const Value& x, std::int64_t first, std::int64_t count);
Value concat_columns(Tape& tape, std::span<const Value> parts);
Value concat_rows(Tape& tape, std::span<const Value> parts);
/// In place: column i of `part` replaces column `columns[i]` of `whole`, if it has such a column.
Value replace_columns(Tape& tape, const Value& whole, const Value& part,
                      std::span<const std::int64_t> columns);
Value dropout(Tape& tape, const Value& x, float probability, std::uint64_t key);
/// Returns [1, cols], and has no backward pass.
Tensor column_sums(const Tensor& x);

// Tensor parallelism (collectives.cpp).

/// Works in place.
Value all_reduce_sum(Tape& tape, Value x, Group& ranks);
/// Concatenates the ranks' `x`. All ranks must give the result the same gradient, which counts
/// once.
Value all_gather_columns(Tape& tape, const Value& x, std::span<const std::int64_t> widths,
                         Group& ranks);

inline constexpr std::int64_t kScaleColumns = 8;
/// LLM.int8 quantizes a token by its absmax without outliers, and in a row-parallel layer another
/// rank may hold that value. So each rank's matrix ends in `kScaleColumns` columns of zeros, and
/// this appends as many to its input, with the global absmax among them. Any back end's kernel then
/// quantizes as it would on one rank.
Value with_shared_int8_scale(Tape& tape, const Value& x, float threshold, Group& ranks);

// Recurrent layers (recurrent.cpp). In a batch with shared prefixes, `parts` replaces `state`.

Value causal_conv(Tape& tape, const Value& x, const ConvParams& params, const RecurrentState& state,
                  std::span<const UnsharedPart> parts = {});
Value scan(Tape& tape, const Value& qkv, const Value& gates, const ScanParams& params,
           const RecurrentState& state, std::span<const UnsharedPart> parts = {});

// The parts of a layer (layers.cpp).

/// A frozen norm whose weight and bias an adapter may replace. A null adapter replaces nothing.
struct AdaptableNorm {
  /// The same norm with a weight of ones and a bias of zeros. Its result times `weight(...)` is the
  /// adapted norm's, apart from the bias.
  Norm unweighted() const;
  Value weight(Tape& tape, const ModuleAdapter* adapter) const;

  Norm frozen;
  /// Added to an adapter's weight, as it has been to the frozen one.
  float weight_offset = 0;
};

Value normalize(Tape& tape, const Value& x, const AdaptableNorm& norm,
                const ModuleAdapter* adapter);
Value activate(Tape& tape, const Value& y, const LinearOptions& options);
void qk_norm(Tape& tape, Value& qkv, const AttentionShape& shape, const Norm& queries,
             const Norm& keys);
/// Normalizes each value head of `qkv` by itself, in place.
void value_norm(Tape& tape, Value& qkv, const AttentionShape& shape, const Norm& norm);
void apply_rope(Tape& tape, Value& qkv, const AttentionShape& shape, const Tensor& table,
                RopeStyle style);
/// In a batch with shared prefixes, `parts` replaces `layout`.
Value attention(Tape& tape, const Value& qkv, KvCache& cache, const BatchLayout& layout,
                const AttentionParams& params, std::span<const UnsharedPart> parts = {});

/// Activation checkpointing: runs `block` saving only its inputs, and again in the backward pass.
/// The `side_values` that are present are inputs too, and `block` may set the others as outputs.
/// With `offloads_input`, `x` is saved in host memory.
Value checkpoint(Tape& tape, const Value& x, std::span<Value> side_values,
                 const std::function<Value(Tape&, const Value&, std::span<Value>)>& block,
                 bool offloads_input = false);

}  // namespace kbit::ops
