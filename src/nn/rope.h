// How attention learns where a token is.
#pragma once

#include <variant>
#include <vector>

#include "backend/backend.h"

namespace kbit {

/// Slows every frequency by `factor`.
struct LinearScaling {
  float factor;

  bool operator==(const LinearScaling&) const = default;
};

/// Slows by `factor` the frequencies that turn fewer than `slow_rotations` times in the original
/// context, keeps those that turn more than `fast_rotations` times, and blends those between.
struct Llama3Scaling {
  float factor;
  float slow_rotations;
  float fast_rotations;
  int original_context;

  bool operator==(const Llama3Scaling&) const = default;
};

/// Like Llama3Scaling, but blending by the number of the pair.
struct YarnScaling {
  float factor;
  float slow_rotations;
  float fast_rotations;
  int original_context;
  /// Whether the blend starts and ends on whole pairs.
  bool truncated;

  bool operator==(const YarnScaling&) const = default;
};

/// Slows each frequency by its own factor, and by another once a sequence outgrows the original
/// context.
struct LongRopeScaling {
  std::vector<float> short_factors;
  std::vector<float> long_factors;
  int original_context;

  bool operator==(const LongRopeScaling&) const = default;
};

struct RopeSpec {
  /// How many values of each head rotate.
  int dims = 0;
  float theta = 10000;
  RopeStyle style = RopeStyle::neox;
  std::variant<std::monostate, LinearScaling, Llama3Scaling, YarnScaling, LongRopeScaling> scaling;
  /// Multiplies the values that rotate.
  float magnitude = 1;

  bool operator==(const RopeSpec&) const = default;
};

/// Radians per position for each pair of values, rounded as transformers rounds them. With
/// LongRopeScaling, those for long sequences follow.
std::vector<float> rope_frequencies(const RopeSpec& spec);
Rope make_rope(Backend& backend, const RopeSpec& spec);

/// What each head's scores lose for each position of distance.
std::vector<float> alibi_slopes(int heads);

}  // namespace kbit
