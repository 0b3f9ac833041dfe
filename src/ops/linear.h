// The one operation of a linear layer: norm, matmul, adapters, activation and residual.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "dist/group.h"
#include "ops/adapter.h"
#include "ops/ops.h"

namespace kbit::ops {

inline constexpr size_t kMaxProjections = 3;

/// The frozen projections of one input, such as Q, K and V.
struct LinearGroup {
  /// `x` as the weights take it: see with_shared_int8_scale.
  Value input_for(Tape& tape, const Value& x) const;

  std::vector<Weights> weights;
  /// Null unless the weights are the LLM.int8 shards of a row-parallel layer.
  Group* int8_ranks = nullptr;
  /// Scratch space that is kept between calls, so that a decode step allocates nothing.
  mutable std::vector<LoraSegment> updates;
};

/// As LinearOptions.
struct LinearSteps {
  const AdaptableNorm* norm = nullptr;
  Activation activation = Activation::none;
  bool gated = false;
  float softcap = 0;
  Value residual;
};

/// What the adapter of some consecutive rows changes. A null pointer means no change.
struct LinearAdapter {
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  const ModuleAdapter* norm = nullptr;
  std::array<const ModuleAdapter*, kMaxProjections> projections{};
  /// A projection without a key has no dropout.
  std::array<std::optional<std::uint64_t>, kMaxProjections> dropout_keys{};
};

/// `adapters` cover the rows of `x` in order. If there are several, the tape must be off.
Value linear(Tape& tape, const Value& x, const LinearGroup& group, const LinearSteps& steps,
             std::span<const LinearAdapter> adapters);

}  // namespace kbit::ops
