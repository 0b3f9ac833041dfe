#pragma once

#include <filesystem>

#include "base/json.h"

namespace kbit::train {

/// The version of the rules by which options and files become a run. A run keeps the version that
/// it began with, so that its checkpoints resume to the result that it would have had.
enum class CompatVersion {
  /// Numbers lose their spelling, fewer do-not-train marks hold, `history` is left out, and rows
  /// are held out by a shuffle. Checkpoints without a `rules_version` have these.
  v1 = 1,
  v2 = 2,
};

inline constexpr CompatVersion kCurrentCompatVersion = CompatVersion::v2;
inline constexpr const char* kCompatVersionKey = "rules_version";

/// Those that `stored`, the content of `file`, names. Throws an Error if they are a later kbit's.
CompatVersion read_compat_version(const Json& stored, const std::filesystem::path& file);

}  // namespace kbit::train
