#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cli/option.h"

namespace kbit::cli {

/// Reads one command's words, and its `--config` file, into the targets of its options. The options
/// that every command has are built in.
class Parser {
 public:
  /// `words` follow the command's name.
  Parser(std::string_view command, std::string_view summary, std::span<const std::string> words);
  Parser(const Parser&) = delete;
  Parser& operator=(const Parser&) = delete;

  enum class Need { required, optional };

  /// Adds an option that may also be given by position, without its name.
  void positional(Option option, Need need);
  /// Adds options under a heading of the help.
  void section(std::string_view title, const Options& options);
  /// Adds a command line to the end of the help.
  void example(std::string_view arguments);

  /// Makes `parse` add the listed options to `listing` and return false, without reading a word.
  void only_list_options(Options& listing) { listing_ = &listing; }
  /// Returns false if the user asked for help and got it, so that nothing is left to do.
  [[nodiscard]] bool parse();
  /// After parsing, logs a note for each of these options that was given: it has no effect `when`.
  void note_unused(std::span<const std::string_view> names, std::string_view when) const;
  void note_unused(const Options& options, std::string_view when) const;
  void note_unused(std::string_view name, std::string_view when) const;
  /// After parsing, the command with all its options but those `left_out`, for a shell. It needs no
  /// config file. The path given for an option among `paths` is replaced by its name in capitals.
  std::string command_line(std::initializer_list<std::string_view> left_out,
                           std::initializer_list<std::string_view> paths) const;
  /// Whether the result is to be one JSON object.
  bool json() const { return json_; }

 private:
  struct Match {
    const Option* option;
    /// The name was the switch's with `no-` before it.
    bool negated;
  };
  struct Assignment {
    const Option* option;
    Given given;
  };

  Options general_options();
  std::string help() const;
  const std::string& take_word();
  Match find(std::string spelling, const std::string& shown) const;
  void assign(Match match, Given given);
  void read_option(const std::string& word);
  void read_positional(const std::string& word);
  void read_config(const std::string& path);
  /// The first value that the option of this name got, if any.
  const Given* assigned(std::string_view name) const;

  std::string command_;
  std::string_view summary_;
  /// Those not read yet.
  std::span<const std::string> words_;

  /// The positional ones come first.
  Options options_;
  std::vector<Need> positionals_;
  std::vector<Assignment> assignments_;

  std::string usage_;
  std::string argument_help_;
  std::string option_help_;
  std::string examples_;

  bool json_ = false;
  Options* listing_ = nullptr;
};

}  // namespace kbit::cli
