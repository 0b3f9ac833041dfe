// The `checkpoint-N` folders of a run. Each is written atomically, with checksums to detect damage.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>

#include "base/files.h"
#include "runtime/checkpoint_manifest.h"

namespace kbit::train {

/// The names of the checkpoints in `folder`, intact or not.
std::set<std::string> checkpoint_names(const fs::path& folder);

/// Throws if `folder` holds a checkpoint that a later release wrote.
void require_known_versions(const fs::path& folder);
/// Throws if `folder` holds a `checkpoint-N` of another program, which saving might replace.
void require_own_checkpoints(const fs::path& folder);
/// Whether `folder` is absent, or holds only leftovers of a run that was killed before it saved.
bool holds_no_results(const fs::path& folder);

/// Saves and rotates the checkpoints of one run, which must have its folder to itself.
class Checkpoints {
 public:
  /// Creates the folder, and removes what a killed run left half written. A `limit` of 0 keeps all.
  Checkpoints(fs::path folder, int limit);

  const fs::path& folder() const { return folder_; }
  /// Saves a checkpoint, whose files `write` creates. Rotation never deletes that of `best_step`.
  fs::path save(std::int64_t step, std::int64_t best_step,
                const std::function<void(const fs::path&)>& write) const;
  void remove_all() const;

 private:
  fs::path folder_;
  int limit_;
};

}  // namespace kbit::train
