// From the paths that a user gives to the files that are read.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "train/dataset.h"

namespace kbit::train {

inline constexpr std::string_view kCureForOtherSources =
    "Parquet, Arrow and hub data sets come through Python, not through this program: "
    "datasets.load_dataset(...)[\"train\"].to_json(\"rows.jsonl\") makes a file that it reads";

/// A file that can be read more than once. A pipe is first copied into a nameless file.
class DataFile {
 public:
  /// "-" is standard input.
  explicit DataFile(const fs::path& path);

  /// For messages.
  const std::string& name() const { return name_; }
  /// Such as ".csv": in lower case, and without ".gz".
  const std::string& extension() const { return extension_; }
  /// A new descriptor at the file's start, which the caller closes.
  int open() const;

 private:
  std::string name_;
  std::string extension_;
  std::shared_ptr<Descriptor> copy_;
};

struct DataFiles {
  std::vector<DataFile> train;
  std::vector<DataFile> held_out;
};

/// A folder stands for the data files in and below it. If their paths name splits, as in
/// `train.jsonl` and `test.jsonl`, one split is trained on and one held out.
DataFiles find_data_files(const DataOptions& options, std::vector<std::string>& notices);

}  // namespace kbit::train
