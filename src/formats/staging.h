// Every result is written to a staging folder, which is also the lock on its target, and is then
// published by renames. At every moment, `kill -9` included, the target is the old result or the
// new one.
#pragma once

#include <set>
#include <string>

#include "base/files.h"

namespace kbit {

inline constexpr const char* kStagingSuffix = ".incoming.tmp";
/// The name of a staging folder that lies inside its target.
inline constexpr const char* kInnerStaging = "kbit.incoming.tmp";

class Staging {
 public:
  /// Creates the folders above `target`. Throws if another writer has it. Removes what a killed
  /// writer left, after finishing its publication if that had begun.
  explicit Staging(const fs::path& target);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  /// Removes whatever was not published.
  ~Staging();

  /// Returns the target as an absolute path.
  const fs::path& target() const { return target_; }
  /// The empty folder to write into.
  const fs::path& path() const { return fresh_; }
  /// Returns the names in the target folder, except for a staging folder inside it.
  std::set<std::string> names_in_target() const;

  /// Moves the entries of `path()` into the target folder. The target's entries in `replaced` are
  /// removed, and the others stay. An existing folder keeps its inode, so that it can be a shell's
  /// working directory.
  void publish_folder(const std::set<std::string>& replaced);

 private:
  void lock();
  bool publish_by_exchange(const std::set<std::string>& replaced);
  void publish_by_journal(const std::set<std::string>& replaced);
  void finish_journal();

  fs::path target_;
  /// `TARGET.incoming.tmp`, or a folder inside a target that is a mount point or whose parent is
  /// read-only.
  fs::path root_;
  fs::path fresh_;
  Descriptor lock_;
};

/// Finishes a publication into `folder` that was killed halfway. That can happen only where folders
/// cannot be exchanged: on network file systems, and at mount points.
void finish_publishing(const fs::path& folder);

}  // namespace kbit
