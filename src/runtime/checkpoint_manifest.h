// Finds training checkpoints, and verifies each against its manifest of file sizes and checksums.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "base/files.h"

namespace kbit::train {

inline constexpr const char* kManifestFile = "kbit_checkpoint.json";
inline constexpr const char* kTrainerStateFile = "trainer_state.json";

/// The `checkpoint-N` folders in `folder` by step, the newest first.
std::map<std::int64_t, fs::path, std::greater<>> checkpoints_in(const fs::path& folder);

/// Returns the newest intact checkpoint in `folder`, and warns of each newer one that is damaged.
/// If `folder` is itself a checkpoint, the search starts there and goes backwards. Returns nothing
/// if there are no checkpoints, and throws if all are damaged.
std::optional<fs::path> find_checkpoint(const fs::path& folder);

/// Returns the reason why a checkpoint is unusable, or nothing if it is intact.
std::optional<std::string> checkpoint_fault(const fs::path& checkpoint);

/// Throws if a later release of kbit wrote `checkpoint`.
void require_known_version(const fs::path& checkpoint);

/// Records the size and checksum of every file in `checkpoint`.
void write_manifest(const fs::path& checkpoint);

}  // namespace kbit::train
