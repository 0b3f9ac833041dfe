#pragma once

#include <cstddef>
#include <span>

#include "base/files.h"

namespace kbit::train {

/// Zeroed memory that lives in a nameless file on a disk, and is resident only while it is used.
class PagedFile {
 public:
  /// In `folder`, unless that is itself in memory: then in $TMPDIR or /var/tmp.
  PagedFile(const fs::path& folder, size_t bytes);
  PagedFile(const PagedFile&) = delete;
  PagedFile& operator=(const PagedFile&) = delete;
  ~PagedFile();

  std::span<std::byte> bytes() const { return {data_, size_}; }
  /// Takes everything out of the resident set. The values stay.
  void release() const;

 private:
  std::byte* data_ = nullptr;
  size_t size_;
};

}  // namespace kbit::train
