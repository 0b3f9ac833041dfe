#include "cli/help.h"

#include <algorithm>
#include <set>
#include <utility>

#include <nlohmann/json.hpp>

namespace kbit::cli {
namespace {

using options::Group;
using options::Option;

/// Formats an indented term with its explanation, which is wrapped and starts at `column`.
std::string help_row(std::string_view term, std::string_view explanation, size_t column) {
  constexpr size_t kWidth = 80;
  std::string rows;
  std::string line = fmt::format("  {}", term);
  if (line.size() + 2 > column) rows = std::exchange(line, "") + "\n";
  while (!explanation.empty()) {
    const size_t room = kWidth - column;
    const size_t length = explanation.size() <= room
                              ? explanation.size()
                              : std::min(explanation.rfind(' ', room), explanation.size());
    rows +=
        fmt::format("{:{}}{}\n", std::exchange(line, ""), column, explanation.substr(0, length));
    explanation.remove_prefix(std::min(length + 1, explanation.size()));
  }
  return rows;
}

/// Returns the option as the help shows it, such as "-o, --output-dir DIR".
std::string term_of(const Option& option) {
  if (option.traits.positional) return option.value.placeholder;
  std::string term;
  for (const std::string& alias : option.traits.aliases) {
    if (alias.starts_with('-')) term += alias + ", ";
  }
  term += "--" + option.name;
  return option.value.placeholder.empty() ? term : term + " " + option.value.placeholder;
}

Json table_as_json(const options::Table& table) {
  Json rows = Json::array();
  for (const Group& group : table) {
    for (const Option& option : group.rows) {
      rows.push_back({{"group", group.title},
                      {"term", term_of(option)},
                      {"spellings", option.spellings()},
                      {"keywords", option.keywords()},
                      {"type", name_of(option.value.type)},
                      {"choices", option.value.choices},
                      {"help", option.description()},
                      {"default", option.default_text()},
                      {"is_default_written", !option.traits.default_text.empty()},
                      {"initial_value", option.value.show()},
                      {"positional", option.traits.positional},
                      {"must_match", option.traits.resume != options::Resume::may_change},
                      {"ignored", option.value.support == options::Support::ignored},
                      {"refused", option.value.support == options::Support::refused}});
    }
  }
  return rows;
}

}  // namespace

std::string usage_of(const options::Table& table) {
  std::string usage;
  for (const Group& group : table) {
    for (const Option& option : group.rows) {
      const std::string& name = option.value.placeholder;
      if (option.traits.positional)
        usage += option.traits.required ? " " + name : " [" + name + "]";
    }
  }
  return usage;
}

options::Table listed_options(options::Table table) {
  std::set<std::string> seen;
  for (Group& group : table) {
    std::erase_if(group.rows, [&](const Option& option) {
      return !seen.insert(option.name).second || option.help.empty();
    });
  }
  return table;
}

std::string program_help(std::span<const Command> commands) {
  std::string rows;
  for (const Command& command : commands) rows += help_row(command.name, command.summary, 14);
  return fmt::format(
      "Runs and fine-tunes Hugging Face models, quantized to 4 or 8 bits as they load.\n\n"
      "Usage: kbit COMMAND [ARGUMENTS] [OPTIONS]\n\n{}\n"
      "Try: kbit run HuggingFaceTB/SmolLM2-135M-Instruct \"Why is the sky blue?\"\n"
      "`kbit COMMAND --help` lists a command's options; `kbit --version` gives the version.\n",
      rows);
}

std::string command_help(const Command& command) {
  const options::Table table = listed_options(command.table());
  std::string arguments;
  std::string sections;
  for (const Group& group : table) {
    std::string rows;
    for (const Option& option : group.rows) {
      const bool positional = option.traits.positional;
      (positional ? arguments : rows) +=
          help_row(term_of(option), option.help_line(), positional ? 10 : 28);
    }
    if (!rows.empty()) sections += fmt::format("\n{}:\n{}", group.title, rows);
  }
  if (!command.examples.empty()) sections += "\nExamples:\n";
  for (const std::string_view example : command.examples)
    sections += fmt::format("  kbit {} {}\n", command.name, example);
  return fmt::format(
      "{}.\n\nUsage: kbit {}{} [OPTIONS]\n{}{}{}\n"
      "A flag is --x, --no-x or --x true|false. Names take - and _ alike.\n",
      command.summary, command.name, usage_of(table), arguments.empty() ? "" : "\n", arguments,
      sections);
}

Json option_table_json(std::span<const Command> commands) {
  Json json;
  for (const Command& command : commands)
    json["commands"][std::string(command.name)] = table_as_json(command.table());
  for (const auto& [name, table] : options::python_tables())
    json["python"][std::string(name)] = table_as_json(table);
  return json;
}

options::UsageError unknown_option(std::string_view shown,
                                   const std::optional<std::string>& suggestion,
                                   std::string_view command) {
  return options::UsageError(fmt::format("unknown option {}", shown),
                             suggestion ? fmt::format("did you mean {}?", *suggestion)
                                        : fmt::format("`{} --help` lists the options", command));
}

}  // namespace kbit::cli
