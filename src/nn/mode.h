#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "nn/adapter.h"
#include "ops/ops.h"

namespace kbit {

/// Calibration's hook: receives the input of each linear layer, and the id of its first projection.
using InputObserver = std::function<void(ModuleId, const Tensor& input)>;

/// How a forward pass runs: its tape, its adapters and its dropout.
struct Mode {
  Tape& tape;
  /// The adapter of all rows. Null means the base model.
  const Adapter* adapter = nullptr;
  /// Without a seed there is no dropout.
  std::optional<std::uint64_t> dropout_seed;
  /// Empty, unless rows differ in their adapters. Then `adapter` is null, and the tape is off.
  std::span<const AdapterSegment> segments;
  const InputObserver* observer = nullptr;

  /// The mode for rows with these adapters.
  static Mode of(Tape& tape, std::span<const AdapterSegment> segments,
                 std::optional<std::uint64_t> dropout_seed = {});
  const ModuleAdapter* adapter_of(ModuleId module) const;
  /// Whether the adapter of any row changes the module.
  bool adapts(ModuleId module) const;
  Mode on(Tape& other) const { return {other, adapter, dropout_seed}; }

  /// For an operation that cannot mix adapters: calls `compute(segment, mode)` for each segment,
  /// and concatenates the results.
  template <class Function>
  Value per_segment(const Function& compute) const {
    std::vector<Value> parts;
    parts.reserve(segments.size());
    for (const AdapterSegment& segment : segments)
      parts.push_back(compute(segment, Mode{tape, segment.adapter}));
    return ops::concat_rows(tape, parts);
  }
};

/// A segment's rows of `x`, which may be absent.
inline Value rows_of(const Value& x, const AdapterSegment& segment) {
  return x ? Value{x.data.slice(segment.first_row, segment.rows)} : x;
}

}  // namespace kbit
