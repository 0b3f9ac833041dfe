#pragma once

#include <cstddef>
#include <span>

#include "base/files.h"

namespace kbit::train {

/// Zeroed memory backed by an unlinked file on disk, which is resident only while it is in use.
class PagedFile {
 public:
  /// The file goes in `folder`, or in $TMPDIR or /var/tmp if `folder` is on a tmpfs.
  PagedFile(const fs::path& folder, size_t bytes);
  PagedFile(const PagedFile&) = delete;
  PagedFile& operator=(const PagedFile&) = delete;
  ~PagedFile();

  std::span<std::byte> bytes() const { return {data_, size_}; }
  /// Drops all pages from the resident set. Their contents are kept.
  void release() const;

 private:
  std::byte* data_ = nullptr;
  size_t size_;
};

}  // namespace kbit::train
