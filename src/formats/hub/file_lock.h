#pragma once

#include <string_view>

#include "base/files.h"

namespace kbit::hub {

/// An exclusive flock(2), the same lock that huggingface_hub takes. It only avoids duplicate
/// downloads, and correctness does not depend on it: some file systems have no cross-host locks.
class FileLock {
 public:
  /// Blocks until it has the lock or is interrupted. `subject` appears in the waiting notice.
  FileLock(const fs::path& path, std::string_view subject);

 private:
  Descriptor file_;
};

}  // namespace kbit::hub
