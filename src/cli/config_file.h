#pragma once

#include <string>
#include <vector>

namespace kbit::cli {

struct ConfigEntry {
  std::string key;
  /// The values as they would be typed: one for a scalar, one per item of a list, and JSON for a
  /// mapping.
  std::vector<std::string> values;
};

/// Reads a mapping of options from a `.json` file, or else from YAML. A null has no values.
std::vector<ConfigEntry> read_config_file(const std::string& path);

}  // namespace kbit::cli
