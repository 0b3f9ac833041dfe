// Reads `--config` into a command's options. For `kbit train`, the file may also be TRL's,
// Axolotl's or LLaMA-Factory's.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "options/reader.h"

namespace kbit::cli {

/// What the user must be told about a config file.
struct ConfigReport {
  std::string file;
  /// One for each key that cannot be honoured.
  std::vector<options::UsageError> mistakes;
  std::vector<std::string> notes;
  /// The ways in which the run differs from the one that the file's own tool would make.
  std::vector<std::string> warnings;

  /// Throws one error that lists all the mistakes, if there are any.
  void throw_mistakes() const;
  void log() const;
};

/// Gives `reader`, which has read the command line, the options of its config file, if it has one.
ConfigReport read_config(options::Reader& reader, std::string_view command);

}  // namespace kbit::cli
