// The rows of the option table. The command line, config files, shell completion, Python's keywords
// and type stubs, the resume check and the option reference all derive from them.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace kbit::options {

/// A mistake in the options themselves, and not in a file that they name. The exit status is 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// A name that is not an option. Python raises it as a KeywordError.
class UnknownOption : public UsageError {
 public:
  using UsageError::UsageError;
};

inline UsageError contradiction(std::string_view first, std::string_view second) {
  return UsageError(fmt::format("{} contradicts {}", second, first), "give only one of them");
}

enum class Source { command_line, config_file, keyword };

/// One value that the user gave for an option. Every front end passes values as text.
struct Given {
  /// The option as the user wrote it: "--top_k", "top_k in run.yaml" or "top_k".
  std::string name;
  /// The value, which is "true" or "false" for a flag.
  std::string text;
  Source source = Source::command_line;
  /// Whether the name alone implies the value, as in `--no-x`.
  bool bare = false;

  /// Formats the name and the value for a message.
  std::string describe() const;
  /// Makes the error for a value that is not `expected`.
  UsageError invalid(std::string_view expected) const;
};

/// The type decides how many words the command line reads, and which Python objects are accepted.
enum class Type {
  /// `--x`, `--no-x` or `--x true|false`.
  flag,
  integer,
  number,
  size,
  text,
  dtype,
  /// A path or a hub id. Model cards never quote one.
  path,
  /// A path, or the option alone for "true".
  path_or_flag,
  /// A JSON object, which config files and Python write as a mapping.
  json,
  /// One value of any Python type.
  any,
  // The list types follow. A list takes every word up to the next option, and may be repeated.
  texts,
  /// Entries of `datasets`, each a JSON object or a path. Python also takes rows in memory.
  datasets,
  names,
  numbers,
  /// Reward functions. Python also takes callables.
  rewards,
  /// Data files. Python also takes rows in memory.
  data,
};

std::string_view name_of(Type type);
inline bool is_list(Type type) {
  return type >= Type::texts;
}

/// What kbit does with an option. The last two are for the options of other tools.
enum class Support { supported, ignored, refused };

/// How an option's value is parsed, and the field that it is bound to. The functions refer to that
/// field, so the field must outlive them.
struct Value {
  Type type = Type::text;
  /// The value's name in the help, such as "N".
  std::string placeholder;
  /// Checks and stores a value. A list calls it once for each item.
  std::function<void(const Given&)> store;
  /// Formats the field. Before parsing, that gives the default. An unset field gives "".
  std::function<std::string()> show = [] { return std::string(); };
  /// The accepted words, if there is a fixed set.
  std::vector<std::string> choices;
  Support support = Support::supported;
};

/// Whether a resumed run must give an option the same value as its checkpoint.
enum class Resume {
  may_change,
  /// Checkpoints record the value unless it is the default, so older checkpoints still resume.
  must_match,
  /// Checkpoints record the value even if it is the default. This is not for new options.
  always_recorded,
  /// The trainer records the option's effect instead, such as a digest of the tokenized data.
  by_effect,
};

/// The optional parts of a row.
struct Traits {
  /// Other names. One that starts with a dash, such as "-tp", is a short form.
  std::vector<std::string> aliases;
  /// Describes the default in words, where the field's initial value does not tell it.
  std::string default_text;
  Resume resume = Resume::may_change;
  /// The value that a config file's null or Python's None stands for. Otherwise they mean unset.
  std::string if_null;
  /// The name of another option, without which this one has no effect.
  std::string needs;
  bool required = false;
  /// Whether the command line also takes the value by position.
  bool positional = false;
  /// Whether Python takes the value as a parameter of the function, and not as a keyword option.
  bool python_parameter = false;
  /// Whether the value may hold a user's private text, which no model card or tracker gets.
  bool is_private = false;
  /// The training methods that have the option, such as "dpo kto". Empty means all.
  std::string methods;
};

struct Option {
  /// The name with hyphens, and without the leading dashes.
  std::string name;
  Value value;
  /// "{}" stands for the list of choices. An option without help is accepted but not listed.
  std::string help;
  Traits traits;

  /// Returns the name and the aliases with their dashes.
  std::vector<std::string> spellings() const;
  /// Returns the names that Python accepts.
  std::vector<std::string> keywords() const;
  /// Returns the help with its choices filled in.
  std::string description() const;
  /// Returns the default for people to read. Call it before parsing.
  std::string default_text() const;
  /// Returns the description with its default, as in "The LoRA rank (default: 16)".
  std::string help_line() const;
};

/// The options under one heading of the help.
struct Group {
  std::string title;
  /// This applies to the rows that do not say otherwise.
  Resume resume = Resume::may_change;
  std::vector<Option> rows;
  /// If set, this runs after all values are stored, to resolve options that depend on each other.
  std::function<void()> finish;

  void add(std::string name, Value value, std::string help = {}, Traits traits = {}) {
    if (traits.resume == Resume::may_change) traits.resume = resume;
    rows.push_back({std::move(name), std::move(value), std::move(help), std::move(traits)});
  }
};

/// All options of one command or Python function. If a name occurs twice, the first row wins.
using Table = std::vector<Group>;

}  // namespace kbit::options
