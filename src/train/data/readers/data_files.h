// Resolves the paths and hub ids that a user gives into data files.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/files.h"
#include "train/data/dataset.h"
#include "train/data/readers/conversion.h"

namespace kbit::train {

/// Returns the extension in lower case and without ".gz", such as ".csv".
std::string extension_of(const fs::path& path);

/// A file that can be read more than once. A pipe is first copied into a temporary file.
class DataFile {
 public:
  /// "-" is standard input.
  explicit DataFile(const fs::path& path);
  /// Wraps a temporary file of JSON Lines.
  DataFile(std::string name, Descriptor rows);

  /// The name to show in messages.
  const std::string& name() const { return name_; }
  const std::string& extension() const { return extension_; }
  /// Returns a new descriptor at the file's start, which the caller closes.
  int open() const;

  /// Returns `run` with this file's column options, and without its lists of paths.
  DataOptions options_for(DataOptions run) const;

  /// The options of the path that the file came from. Its `split` is only a slice, or empty.
  DatasetSource source;
  /// The files of one path have the same index.
  int source_index = 0;
  /// Whether the columns that `source` names are the run's, which some files may lack.
  bool has_run_columns = true;

 private:
  std::string name_;
  std::string extension_;
  std::shared_ptr<Descriptor> copy_;
};

struct DataFiles {
  std::vector<DataFile> train;
  std::vector<DataFile> held_out;
};

/// A folder means all data files in and below it. If their paths name splits, as in `train.jsonl`
/// and `test.jsonl`, one split is trained on and one held out.
DataFiles find_data_files(const DataOptions& options, std::vector<std::string>& notices);

}  // namespace kbit::train
