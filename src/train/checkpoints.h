// The folders `checkpoint-N`, which appear whole or not at all and can tell if they were damaged.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>

#include "base/files.h"

namespace kbit::train {

/// The newest checkpoint in `folder` that is intact, with a warning for each newer one. If `folder`
/// is a checkpoint, that one or else one before it. Gives nothing if there are none at all, and
/// throws if all are damaged.
std::optional<fs::path> find_checkpoint(const fs::path& folder);

/// Why a checkpoint cannot be used, if it cannot.
std::optional<std::string> checkpoint_fault(const fs::path& checkpoint);

/// The names of those in `folder`, intact or not.
std::set<std::string> checkpoint_names(const fs::path& folder);

/// Throws if `folder` holds a checkpoint that a later release wrote.
void require_known_versions(const fs::path& folder);
/// Throws if `folder` holds a `checkpoint-N` of another program, which saving might replace.
void require_own_checkpoints(const fs::path& folder);
/// Whether `folder` is absent, or holds only what a run left that was killed before it had saved.
bool holds_no_results(const fs::path& folder);

/// The checkpoints of one run, which must have their folder to itself.
class Checkpoints {
 public:
  /// Creates the folder, and removes what a killed run left half written. A `limit` of 0 keeps all.
  Checkpoints(fs::path folder, int limit);

  const fs::path& folder() const { return folder_; }
  /// `write` fills the folder that it is given. The limit spares the checkpoint of `best_step`.
  fs::path save(std::int64_t step, std::int64_t best_step,
                const std::function<void(const fs::path&)>& write) const;
  void remove_all() const;

 private:
  fs::path folder_;
  int limit_;
};

}  // namespace kbit::train
