// All commands write their results through these classes: under a lock, atomically, never over an
// input, and removing nothing but the result that is replaced.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "formats/staging.h"

namespace kbit {

/// The files and folders that a command reads. Empty paths are ignored.
using Inputs = std::vector<fs::path>;

/// The output folder of a model or an adapter.
class OutputFolder {
 public:
  /// Refuses a `target` that holds anything, unless `overwrite`. `other_files` are the names that
  /// belong to an earlier result there, beside those of result_files.
  OutputFolder(const fs::path& target, bool overwrite, const Inputs& inputs,
               std::set<std::string> other_files = {});

  /// The folder to write into.
  const fs::path& path() const { return staging_.path(); }

  /// Replaces the earlier result and the entries in `also_replaced`, and logs their names. Any
  /// other file that is in the way is kept under a new name.
  void commit(const std::set<std::string>& also_replaced = {});

 private:
  /// Throws if the target may not be written to, and otherwise returns the names in it.
  std::set<std::string> check_target() const;
  std::set<std::string> earlier_result(const std::set<std::string>& names) const;

  Staging staging_;
  bool overwrite_;
  std::set<std::string> other_files_;
};

class OutputFile {
 public:
  /// Refuses a `target` that holds anything, unless `overwrite`.
  OutputFile(const fs::path& target, bool overwrite, const Inputs& inputs);

  /// Where to write the file. It must be flushed, as AtomicFile does.
  fs::path path() const { return staging_.path() / staging_.target().filename(); }
  /// Throws unless `commit` may replace what is there now.
  void check_target() const;
  void commit();

 private:
  Staging staging_;
  bool overwrite_;
};

}  // namespace kbit
