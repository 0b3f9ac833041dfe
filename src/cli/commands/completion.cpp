#include <algorithm>
#include <iterator>

#include <fmt/format.h>

#include "base/os/shell.h"
#include "base/strings.h"
#include "cli/commands/commands.h"
#include "cli/help.h"
#include "cli/output.h"

namespace kbit::cli {
namespace {

using options::Option;

std::vector<Option> options_of(const Command& command) {
  std::vector<Option> rows;
  for (const options::Group& group : listed_options(command.table())) {
    std::ranges::copy_if(group.rows, std::back_inserter(rows),
                         [](const Option& option) { return !option.traits.positional; });
  }
  return rows;
}

/// Returns the option's choices, separated by spaces, without patterns such as cuda:N.
std::string choices_of(const Option& option) {
  std::string words;
  for (const std::string& choice : option.value.choices) {
    if (choice == ascii_lower(choice)) words += (words.empty() ? "" : " ") + choice;
  }
  return words;
}

std::string bash_completion() {
  std::string names;
  std::string cases;
  std::string values;
  for (const Command& command : commands()) {
    names += fmt::format("{} ", command.name);
    std::string words;
    for (const Option& option : options_of(command)) {
      words += fmt::format(" --{}", option.name);
      if (const std::string choices = choices_of(option); !choices.empty())
        values += fmt::format("      {}--{}) words='{}' ;;\n", command.name, option.name, choices);
      if (option.value.type == options::Type::flag && option.name != "help")
        words += fmt::format(" --no-{}", option.name);
    }
    cases += fmt::format("      {}) words='{}' ;;\n", command.name, trim(words));
  }
  return fmt::format(R"(_kbit() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} words=
  if [ "$COMP_CWORD" -eq 1 ]; then
    words='{}--help --version'
  elif [[ $word == -* ]]; then
    case ${{COMP_WORDS[1]}} in
{}    esac
  else
    case ${{COMP_WORDS[1]}}${{COMP_WORDS[COMP_CWORD-1]}} in
{}    esac
  fi
  COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -o default -F _kbit kbit
)",
                     names, cases, values);
}

std::string fish_completion() {
  std::string lines;
  for (const Command& command : commands()) {
    lines += fmt::format("complete -c kbit -f -n __fish_use_subcommand -a {} -d {}\n", command.name,
                         shell_quoted(std::string(command.summary)));
    for (const Option& option : options_of(command)) {
      const std::string choices = choices_of(option);
      const std::string value = option.value.type == options::Type::flag ? ""
                                : choices.empty()                        ? " -r"
                                                  : fmt::format(" -x -a '{}'", choices);
      lines += fmt::format("complete -c kbit -n '__fish_seen_subcommand_from {}' -l {}{} -d {}\n",
                           command.name, option.name, value, shell_quoted(option.description()));
    }
  }
  return lines;
}

void print_completion(options::CompletionArguments& arguments, const Parser& parser) {
  const std::string& shell = arguments.shell;
  parser.note_unused("json", "here");
  if (shell == "zsh") print("autoload -U compinit bashcompinit && compinit && bashcompinit\n");
  print(shell == "fish" ? fish_completion() : bash_completion());
}

}  // namespace

Command completion_command() {
  return make_command("completion", "Print a script that completes commands and options in a shell",
                      print_completion, {"bash > ~/.local/share/bash-completion/completions/kbit"});
}

}  // namespace kbit::cli
