// Turns the keys of a config file into options, by a table of rules.
#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "cli/config/config_file.h"
#include "cli/config/config_formats.h"
#include "options/reader.h"

namespace kbit::cli {

class Translation;

using KeyAction = std::function<void(Translation&, const ConfigKey&)>;

/// What to do with some keys. The first rule that names a key applies, unless the key is not set.
struct KeyRule {
  /// Names, separated by spaces. "prefix*" stands for all that start so. "name=value" gives the
  /// tool's default, at which there is nothing to do.
  std::string_view names;
  KeyAction action;
};

using KeyRules = std::vector<KeyRule>;

/// A trainer whose config files kbit reads.
struct Tool {
  std::string_view name;
  bool (*recognizes)(const ConfigSection& file);
  /// Sets the training method, on which rules may depend. It is null if files do not name one.
  void (*start)(Translation&) = nullptr;
  /// A key that has no rule is the option of the same name.
  KeyRules (*rules)();
  /// Sets what depends on several keys, and the tool's defaults. It runs after the rules.
  void (*finish)(Translation&);
};

class Translation {
 public:
  /// `tool` is null for a file of kbit's own.
  Translation(options::Reader& reader, std::string_view command, const ConfigSection& file,
              const Tool* tool);

  ConfigReport run(const KeyRules& rules);

  const ConfigSection& file() const { return file_; }
  /// Whether the option has a value so far, from anywhere.
  bool has(std::string_view option) const;
  /// Whether the command line sets the option, or another that takes its place.
  bool is_typed(std::string_view option) const;
  /// Returns the option's value so far, or `fallback`.
  std::string value(std::string_view option, std::string_view fallback = {}) const;
  std::string method() const;

  /// Applies rules to a mapping inside the file. A key without a rule is a mistake.
  void apply(const ConfigSection& section, const KeyRules& rules);
  /// Runs `step`, and records a UsageError that it throws, so that all are reported together.
  void attempt(const std::function<void()>& step);

  /// These give an option a value, unless the command line sets it.
  void set(std::string_view option, const ConfigKey& from, const std::string& text);
  void set_all(std::string_view option, const ConfigKey& from,
               const std::vector<std::string>& values);
  /// Gives an option the tool's default, unless it has a value.
  void set_default(std::string_view option, const std::string& text);
  /// Keeps the weights unquantized, as the tools do, unless some option is about quantization.
  void default_to_unquantized();
  /// Sets an environment variable for the run, if it is a harmless one. The environment overrides
  /// the file, as the command line does.
  void set_variable(const std::string& name, const ConfigKey& from);

  /// Reads the key as the option of the same name.
  void pass(const ConfigKey& key);
  void ignore(const ConfigKey& key);
  void refuse(const ConfigKey& key, std::string_view why, std::string_view cure = "leave it out");
  /// Says how the run differs from the tool's own.
  void warn(std::string difference);

 private:
  void apply(const ConfigSection& section, const KeyRules& rules, const KeyAction& otherwise);
  void refuse_unknown(const ConfigKey& key, const KeyRules& rules, bool may_be_option);

  options::Reader& reader_;
  std::string_view command_;
  const ConfigSection& file_;
  const Tool* tool_;
  ConfigReport report_;
  std::vector<std::string> ignored_;
  std::vector<std::string> defaults_;
};

/// The tables of keys, and here the actions that most of their rules have.
namespace keys {

/// The key is kbit's option `name`.
KeyAction option(std::string_view name);
/// If the key is on, it gives the option `name` this value.
KeyAction sets(std::string_view name, std::string_view value);
/// The key is kbit's option of the same name.
void same_name(Translation& t, const ConfigKey& key);
/// The key cannot change the result.
void ignored(Translation& t, const ConfigKey& key);
/// Another rule, or the tool's `finish`, reads the key.
void read_elsewhere(Translation& t, const ConfigKey& key);
/// kbit lacks `feature`, which the key asks for unless it is off or at its default.
KeyAction lacks(std::string_view feature, std::string_view cure = "leave it out");
/// kbit cannot turn off what the key does.
KeyAction always(std::string_view behaviour);
/// If the key is on, the run goes ahead, with a warning that says `how` it differs.
KeyAction differs(std::string_view how);
KeyAction variable(std::string_view name);

}  // namespace keys

/// Concatenates tables.
KeyRules joined(std::initializer_list<KeyRules> tables);

}  // namespace kbit::cli
