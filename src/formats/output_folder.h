#pragma once

#include "base/files.h"

namespace kbit {

/// A folder of results that appears whole or not at all.
class OutputFolder {
 public:
  /// Refuses a `target` that holds anything, unless `overwrite`. Creates the folders above it.
  OutputFolder(const fs::path& target, bool overwrite);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  /// Removes whatever was not committed.
  ~OutputFolder();

  /// The temporary folder to write into. It lies beside the target, or inside a target that is a
  /// mount point or whose parent is read-only.
  const fs::path& path() const { return temporary_; }

  /// A new target appears in one step. One that exists loses its weights, tokenizer, templates and
  /// generation config, and the files whose names are written anew, and keeps everything else. At
  /// no moment can it be loaded as a mixture of old and new, and after an Error it is as it was.
  void commit();

 private:
  /// Whether the target exists. Throws if it may not be written to.
  bool check_target() const;
  void merge_into_target() const;

  fs::path target_;
  bool overwrite_;
  fs::path temporary_;
};

}  // namespace kbit
