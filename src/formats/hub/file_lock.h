#pragma once

#include <string_view>

#include "base/files.h"

namespace kbit::hub {

/// An exclusive flock(2), which is also what huggingface_hub takes. It dies with its process.
/// It only saves a second download: some file systems have no locks, or only host-local ones.
class FileLock {
 public:
  /// Waits for as long as it takes, or until interrupted. `subject` is for the notice.
  FileLock(const fs::path& path, std::string_view subject);

 private:
  Descriptor file_;
};

}  // namespace kbit::hub
