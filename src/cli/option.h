// A row of a command's option table, and the kinds of value that it can take.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/usage_error.h"

namespace kbit::cli {

/// One value that the user gave for an option.
struct Given {
  /// As the user knows it: "--top_k", or "top_k in run.yaml".
  std::string name;
  /// "true" or "false" for a switch.
  std::string text;
  bool from_file = false;
  /// Set when the name says it all, as in `--no-x`.
  bool bare = false;

  /// Name and value, for messages.
  std::string describe() const;
  /// The error for a value that is not `expected`.
  UsageError invalid(std::string_view expected) const;
};

enum class Arity {
  /// `--x`, `--no-x` or `--x true|false`.
  toggle,
  one,
  /// `--x VALUE`, or `--x` alone for "true".
  optional,
  /// Every word up to the next option. The option may be repeated.
  several,
};

/// How an option's value is written, and where it goes.
struct Value {
  Arity arity = Arity::one;
  /// Stands for the value in the help.
  std::string placeholder;
  /// Called for each value. It refers to its target, which must outlive the parser's work.
  std::function<void(const Given&)> store;
  /// What a config file's null stands for. Empty means that it leaves the option unset.
  std::string if_null;
};

struct Option {
  /// With hyphens, and without the leading dashes.
  std::string name;
  Value value;
  /// An option without help is accepted but not listed.
  std::string help;
  /// Other names. One that starts with a dash, such as "-tp", is a short form.
  std::vector<std::string> aliases;
};

using Options = std::vector<Option>;

std::optional<bool> parse_bool(std::string_view text);
bool read_bool(const Given& given);
int read_int(const Given& given, int least);
/// Finite, and from 0 to `most`.
double read_number(const Given& given, double most = std::numeric_limits<double>::max());
/// `choices` is written "a|b|c". Letter case does not matter.
std::string read_choice(const Given& given, std::string_view choices);

Value toggle(bool& target);
Value toggle(std::optional<bool>& target);
Value text(std::string placeholder, std::string& target);
Value text(std::string placeholder, std::optional<std::string>& target);
/// `choices` is as for `read_choice`, and must outlive the value.
Value one_of(std::string placeholder, std::string_view choices, std::string& target);
/// Free text, which is never split. It must be UTF-8, and not empty.
Value texts(std::string placeholder, std::vector<std::string>& target);
/// Names, separated by commas or spaces.
Value names(std::vector<std::string>& target);
Value real(std::optional<float>& target, float least,
           float most = std::numeric_limits<float>::max());
Value positive(std::optional<float>& target);
Value seed(std::optional<std::uint64_t>& target);
/// Bytes, with an optional unit: 4GB is 4 * 1000^3, and 4GiB is 4 * 1024^3.
Value byte_size(std::uint64_t& target);

/// `Target` is int or std::optional<int>.
template <class Target>
Value integer(Target& target, int least) {
  return {Arity::one, "N",
          [&target, least](const Given& given) { target = read_int(given, least); }};
}

/// `Target` is double or std::optional<double>.
template <class Target>
Value number(Target& target, double most = std::numeric_limits<double>::max()) {
  return {Arity::one, "X",
          [&target, most](const Given& given) { target = read_number(given, most); }};
}

/// An option of another tool that cannot change the result here. It is accepted with a note.
Value no_effect(Arity arity);
/// A name that people try for something that kbit calls otherwise. It is refused, with `instead`.
Value misnamed(Arity arity, std::string_view instead);
/// An option that kbit will have. It is refused, unless its value is `current`: what kbit does now.
Value planned(Arity arity, std::optional<std::string> current = {});

}  // namespace kbit::cli
