// MatmulRunner with a group of matrices, for operations that prepare the input themselves.
#pragma once

#include "backend/cpu/prepared_input.h"

namespace kbit::cpu {

/// What is done to each tile of a product while it is in the cache, before its epilogue. `part` is
/// the member of the group.
class TileUpdates {
 public:
  virtual ~TileUpdates() = default;

  /// Asks for what `apply` will read.
  virtual void prefetch(int /*part*/, const MatmulArgs& /*args*/) const {}
  virtual void apply(int part, const MatmulArgs& args) const = 0;
};

/// As Backend::linear. `prepared` is `x` after its norm. It and `updates` may be null.
Tensor matmul_group(Machine& machine, const Tensor& x, std::span<const Weights> group,
                    const LinearOptions& options, const TileUpdates* updates = nullptr,
                    const PreparedInput* prepared = nullptr);

}  // namespace kbit::cpu
