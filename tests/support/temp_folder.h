#pragma once

#include <cstdlib>
#include <string>
#include <system_error>

#include "base/error.h"
#include "base/files.h"

namespace kbit::test {

/// A fresh folder that is removed with its contents.
class TempFolder {
 public:
  TempFolder() {
    std::string name = (fs::temp_directory_path() / "kbit-test-XXXXXX").string();
    if (mkdtemp(name.data()) == nullptr) throw system_error("cannot create {}", name);
    path_ = name;
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

 private:
  fs::path path_;
};

}  // namespace kbit::test
