#pragma once

#include <optional>

#include "dist/group.h"
#include "nn/norm.h"

namespace kbit {

/// An RMSNorm of column-parallel channels, with a weight for each channel. The channels form equal
/// groups, and each group is normalized by itself:
///
///   y[c] = weight[c] * x[c] / sqrt(mean of x² over the group of c + epsilon)
///
/// Mamba-2's gated norm and a QK-norm over all heads are such norms.
class ShardedNorm {
 public:
  /// If the model has no such module, the norm converts to false and must not be called.
  ShardedNorm(const DecoderSpec& spec, const Parameters& parameters, ModuleId id, Group& ranks);

  explicit operator bool() const { return static_cast<bool>(weighted_); }
  /// `x` and the result are [tokens, this rank's channels]. All ranks must make the call.
  Value operator()(const Value& x, const Mode& mode) const;

 private:
  Value normalize_groups(const Value& x, const Mode& mode) const;
  Value apply_weight(const Value& x, const Mode& mode) const;

  NormShard shard_;
  Normalization weighted_;
  /// The weightless norm of one group.
  std::optional<Normalization> group_;
  Group* ranks_;
  /// Where groups are split: the columns that put this rank's channels among zeros for all the
  /// others, and those that take them out again.
  Tensor spread_;
  Tensor own_;
};

}  // namespace kbit
