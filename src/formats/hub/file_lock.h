#pragma once

#include <string_view>

#include "base/files.h"

namespace kbit::hub {

/// An exclusive flock(2), the same lock that huggingface_hub takes. It only avoids duplicate
/// work, and no download depends on it: some file systems have no cross-host locks.
class FileLock {
 public:
  /// Blocks until it has the lock or is interrupted. `activity` appears in the waiting notice.
  FileLock(const fs::path& path, std::string_view activity);

 private:
  Descriptor file_;
};

}  // namespace kbit::hub
