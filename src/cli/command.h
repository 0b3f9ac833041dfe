#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cli/parser.h"
#include "options/commands.h"

namespace kbit::cli {

struct Command {
  std::string_view name;
  std::string_view summary;
  /// Arguments to show at the end of the help.
  std::vector<std::string_view> examples;
  /// Returns the command's options with their defaults, only for describing them.
  std::function<options::Table()> table;
  /// Parses the words after the command's name, and runs it. It fails by throwing.
  std::function<void(std::span<const std::string>)> run;
};

/// The type of `run`'s arguments chooses the command's option table.
template <class Arguments>
Command make_command(std::string_view name, std::string_view summary,
                     void (*run)(Arguments&, const Parser&),
                     std::vector<std::string_view> examples = {}) {
  const auto table = [] {
    static Arguments defaults;
    return options::command_table(defaults);
  };
  const auto parse_and_run = [name, run](std::span<const std::string> words) {
    Arguments arguments;
    run(arguments, Parser(name, options::command_table(arguments), words));
  };
  return {name, summary, std::move(examples), table, parse_and_run};
}

}  // namespace kbit::cli
