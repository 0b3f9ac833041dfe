// Names the input's columns in the output of batch inference. Names match regardless of case.
#pragma once

#include <map>
#include <set>
#include <string>

#include "base/json.h"
#include "train/data/prompt_stream.h"

namespace kbit::train {

class OutputColumns {
 public:
  /// `renames` is the value of `--rename-columns`.
  explicit OutputColumns(const std::string& renames);

  /// Reserves the keys of `added` for the columns that inference adds.
  void reserve_names_of(const Json& added);
  /// Returns the row's renamed columns. A column keeps its name if the new one is taken, so that
  /// none is lost. Throws an Error if one is left with a reserved name.
  Json of(const StreamedPrompt& row) const;

  /// Notes which renames apply to `row`.
  void observe(const Json& row);
  void warn_of_unused_renames() const;

 private:
  /// These three hold normalized names, except for the new names in `renames_`.
  std::map<std::string, std::string> renames_;
  std::set<std::string> unused_;
  std::set<std::string> reserved_;
};

}  // namespace kbit::train
