// Matmuls with a group of matrices, for fused operations that prepare the input or update the
// result.
#pragma once

#include "backend/cpu/prepared_input.h"

namespace kbit::cpu {

/// A step applied to each tile of a matmul's result while it is in the CPU's cache, before the
/// epilogue. `part` is the member of the group.
class TileUpdates {
 public:
  virtual ~TileUpdates() = default;

  /// Prefetches what `apply` will read.
  virtual void prefetch(int /*part*/, const MatmulArgs& /*args*/) const {}
  virtual void apply(int part, const MatmulArgs& args) const = 0;
};

/// Computes Backend::linear. `prepared` is `x` after its norm. It and `updates` may be null.
Tensor matmul_group(Machine& machine, const Tensor& x, std::span<const Weights> group,
                    const LinearOptions& options, const TileUpdates* updates = nullptr,
                    const PreparedInput* prepared = nullptr);

}  // namespace kbit::cpu
