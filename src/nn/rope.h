// Position encodings: RoPE (rotary position embeddings) with its context-extension methods, and
// ALiBi.
#pragma once

#include <variant>
#include <vector>

#include "backend/backend.h"

namespace kbit {

/// Position interpolation: divides every frequency by `factor`.
struct LinearScaling {
  float factor;

  bool operator==(const LinearScaling&) const = default;
};

/// Llama 3.1's scaling. It divides by `factor` the frequencies that make fewer than
/// `slow_rotations` rotations in the original context, keeps those that make more than
/// `fast_rotations`, and blends those in between.
struct Llama3Scaling {
  float factor;
  float slow_rotations;
  float fast_rotations;
  int original_context;

  bool operator==(const Llama3Scaling&) const = default;
};

/// YaRN. It is like Llama3Scaling, but the blend is linear in the index of the pair.
struct YarnScaling {
  float factor;
  float slow_rotations;
  float fast_rotations;
  int original_context;
  /// Whether the ends of the blend are rounded to whole indices.
  bool truncated;

  bool operator==(const YarnScaling&) const = default;
};

/// LongRoPE. It divides each frequency by its own short factor, or by its long factor once a
/// sequence outgrows the original context.
struct LongRopeScaling {
  std::vector<float> short_factors;
  std::vector<float> long_factors;
  int original_context;

  bool operator==(const LongRopeScaling&) const = default;
};

/// p-RoPE (Barbero et al. 2024), which transformers calls `proportional`. Only the first `pairs`
/// frequencies are kept, divided by `factor`, and the others are zero. Unlike partial RoPE, the
/// pairs and their frequencies are those of the whole head.
struct ProportionalScaling {
  int pairs;
  float factor;

  bool operator==(const ProportionalScaling&) const = default;
};

struct RopeSpec {
  /// The number of values in each head that RoPE applies to.
  int dims = 0;
  float theta = 10000;
  RopeStyle style = RopeStyle::neox;
  std::variant<std::monostate, LinearScaling, Llama3Scaling, YarnScaling, LongRopeScaling,
               ProportionalScaling>
      scaling;
  /// Multiplies the cosines and sines (`attention_factor` in transformers).
  float magnitude = 1;
  /// The scaling of queries by their position, as in Rope.
  float query_growth = 0;
  int query_period = 0;

  bool operator==(const RopeSpec&) const = default;
};

/// The inverse frequencies, in radians per position for each pair of values, rounded as in
/// transformers. With LongRoPE, the frequencies for long sequences follow.
std::vector<float> rope_frequencies(const RopeSpec& spec);
Rope make_rope(Backend& backend, const RopeSpec& spec);

/// ALiBi's slopes: what each head's score loses for each position between query and key.
std::vector<float> alibi_slopes(int heads);

}  // namespace kbit
