#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "nn/adapter.h"
#include "ops/ops.h"

namespace kbit {

/// Is shown what a group of matrices multiplies, with the first of them.
using InputObserver = std::function<void(ModuleId, const Tensor& input)>;

/// How a pass runs.
struct Mode {
  Tape& tape;
  /// May be null.
  const Adapter* adapter = nullptr;
  /// Without one there is no dropout.
  std::optional<std::uint64_t> dropout_seed;
  /// Empty, unless rows differ in their adapters. Then `adapter` is null, and the tape is off.
  std::span<const AdapterSegment> segments;
  /// May be null.
  const InputObserver* observer = nullptr;

  /// For rows that have these adapters.
  static Mode of(Tape& tape, std::span<const AdapterSegment> segments);
  const ModuleAdapter* adapter_of(ModuleId module) const;
  /// Whether the adapter of any row changes the module.
  bool adapts(ModuleId module) const;
  Mode on(Tape& other) const { return {other, adapter, dropout_seed}; }

  /// For what cannot take several adapters at once: joins the results of `compute(segment, its
  /// mode)`.
  template <class Function>
  Value per_segment(const Function& compute) const {
    std::vector<Value> parts;
    parts.reserve(segments.size());
    for (const AdapterSegment& segment : segments)
      parts.push_back(compute(segment, Mode{tape, segment.adapter}));
    return ops::concat_rows(tape, parts);
  }
};

/// A segment's share of `x`, which may be absent.
inline Value rows_of(const Value& x, const AdapterSegment& segment) {
  return x ? Value{x.data.slice(segment.first_row, segment.rows)} : x;
}

}  // namespace kbit
