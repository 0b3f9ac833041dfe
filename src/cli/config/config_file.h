// Reads a config file into its keys, whatever they mean.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "options/option.h"

namespace kbit::cli {

/// A key of a config file, at any depth. The accessors throw a UsageError for a wrong type.
struct ConfigKey {
  std::string name;
  /// The values as they would be typed: one for a scalar, one per item of a list, and JSON for a
  /// mapping. A null has none.
  std::vector<std::string> values;
  /// The way to the key from the top of the file, such as "datasets[0].type".
  std::string place;
  std::string file;

  /// Returns the key's name for messages: "datasets[0].type in run.yaml".
  std::string origin() const;
  /// Returns that name, followed by the value if it is short.
  std::string describe() const;

  /// Whether the key has a value other than null, "" or an empty list or mapping.
  bool is_set() const;
  /// Whether the key is set, and to something other than false.
  bool is_on() const;
  /// Whether the only value is `expected`. Numbers and Booleans may be spelled in any way.
  bool is(std::string_view expected) const;

  /// Returns the only value, or `fallback` if the key is not set.
  std::string text(std::string_view fallback = {}) const;
  double number(double fallback = 0) const;
  /// Returns the mapping, which is empty if the key is not set.
  Json object() const;
  /// Returns the values, each split at its commas.
  std::vector<std::string> names() const;
  /// Returns each item of a list as a key of its own.
  std::vector<ConfigKey> items() const;
};

/// A mapping in a config file.
class ConfigSection {
 public:
  /// Reads a `.json` file, or else YAML.
  static ConfigSection read(const std::string& path);
  /// Takes the mapping that is the value of `parent`.
  explicit ConfigSection(const ConfigKey& parent);

  const std::string& file() const { return parent_.file; }
  const std::vector<ConfigKey>& keys() const { return keys_; }
  /// Also counts a key whose value is null.
  bool has(std::string_view name) const;
  /// Returns a key without values if there is none of that name.
  ConfigKey operator[](std::string_view name) const;
  /// Keeps only the last of several keys with one name, as Python's YAML and JSON parsers do.
  void drop_repeated_keys();

 private:
  ConfigKey child(std::string_view name) const;
  void add(std::string_view name, std::vector<std::string> values);
  void add_all(const Json& object);

  ConfigKey parent_;
  std::vector<ConfigKey> keys_;
};

}  // namespace kbit::cli
