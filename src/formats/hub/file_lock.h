#pragma once

#include <string_view>

#include "base/files.h"

namespace kbit::hub {

/// An exclusive flock(2), which is also what huggingface_hub takes. It dies with its process.
class FileLock {
 public:
  /// Waits for as long as it takes, or until interrupted. `subject` is for the notice.
  FileLock(const fs::path& path, std::string_view subject);

  /// False on a file system that has no locks.
  bool held() const { return held_; }

 private:
  Descriptor file_;
  bool held_ = false;
};

}  // namespace kbit::hub
