// The parts of LoRA and DoRA that `linear` and embeddings are made of.
#pragma once

#include <cstdint>
#include <span>

#include "ops/adapter.h"

namespace kbit::ops {

/// scale * dropout(x) · aᵀ · bᵀ, for the columns of a result from `column` on.
struct LoraTerm {
  /// The factors must outlive the tape.
  const Lora* lora;
  /// The dropout probability in this pass.
  float dropout;
  std::uint64_t dropout_key;
  std::int64_t column;
};

/// Adds the terms to `y` in place, with two matmuls for each.
void add_lora(Tape& tape, Value& y, const Value& x, std::span<const LoraTerm> terms);

/// Backend::lora_linear, for a group that the back end fuses. `residual` is that of `options`.
Value fused_lora_linear(Tape& tape, const Value& x, std::span<const Weights> group,
                        std::span<const LoraTerm> terms, const LinearOptions& options,
                        const Value& residual);

/// Multiplies each output of an adapted module by DoRA's magnitude / norm.
Value apply_dora(Tape& tape, const Value& y, const Lora& lora);

}  // namespace kbit::ops
