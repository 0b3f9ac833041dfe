#pragma once

#include <filesystem>

#include "base/json.h"

namespace kbit::train {

/// The version of the behaviour that turns options and files into a run. A run keeps the version
/// that it began with, so that resuming gives the result of an uninterrupted run.
enum class CompatVersion {
  /// Numbers lose their source text, fewer skip flags apply, `history` is ignored, and a shuffle
  /// picks the held-out rows. Checkpoints without a `rules_version` are of this version.
  v1 = 1,
  /// Labels know only <think> tags, which a fixed text closes, and no conversation is adapted to
  /// its template.
  v2 = 2,
  /// A config file of TRL's gets kbit's defaults.
  v3 = 3,
  /// A row is dropped if the template refuses its system message, and loses that message where the
  /// template shows it only before the user's last turn.
  v4 = 4,
  v5 = 5,
};

inline constexpr CompatVersion kCurrentCompatVersion = CompatVersion::v5;
inline constexpr const char* kCompatVersionKey = "rules_version";

/// Reads the version from `stored`, the content of `file`. Throws an Error if it is too new.
CompatVersion read_compat_version(const Json& stored, const std::filesystem::path& file);

}  // namespace kbit::train
