#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "options/reader.h"

namespace kbit::cli {

using options::UsageError;

/// Reads a command's words, and its `--config` file, into the fields that its table is bound to.
class Parser : public options::Reader {
 public:
  /// `words` are those after the command's name.
  Parser(std::string_view command, options::Table bound, std::span<const std::string> words);

  /// Returns a shell command that repeats this one without a config file, and without the options
  /// in `left_out`. Each path is replaced by its option's name in capitals.
  std::string command_line(std::initializer_list<std::string_view> left_out) const;

 private:
  const std::string& take_word();
  void read_option(const std::string& word);
  void read_positional(const std::string& word);

  std::string command_;
  /// The words that have not been read yet.
  std::span<const std::string> words_;
};

}  // namespace kbit::cli
