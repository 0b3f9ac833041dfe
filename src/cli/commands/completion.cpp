#include <algorithm>

#include <fmt/format.h>

#include "base/os/shell.h"
#include "base/strings.h"
#include "cli/commands/commands.h"
#include "cli/output.h"

namespace kbit::cli {
namespace {

/// Their values must not be stored, since the targets are gone.
Options options_of(const Command& command) {
  Options options;
  Parser parser(command.name, command.summary, {});
  parser.only_list_options(options);
  command.run(parser);
  return options;
}

/// The words that the option takes, if it takes no others.
std::string choices_of(const Option& option) {
  std::string words = option.value.placeholder;
  const bool is_list = words.find('|') != std::string::npos;
  if (!is_list || std::ranges::any_of(words, [](char c) { return c >= 'A' && c <= 'Z'; }))
    return "";
  std::ranges::replace(words, '|', ' ');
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
      if (option.value.arity == Arity::toggle && option.name != "help")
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
      const std::string value = option.value.arity == Arity::toggle ? ""
                                : choices.empty()                   ? " -r"
                                                  : fmt::format(" -x -a '{}'", choices);
      lines += fmt::format("complete -c kbit -n '__fish_seen_subcommand_from {}' -l {}{} -d {}\n",
                           command.name, option.name, value, shell_quoted(option.help));
    }
  }
  return lines;
}

}  // namespace

void completion_command(Parser& parser) {
  std::string shell;
  const auto choose = [&](const Given& given) { shell = read_choice(given, "bash|zsh|fish"); };
  parser.positional({"shell", {Arity::one, "SHELL", choose}, "bash, zsh or fish"},
                    Parser::Need::required);
  parser.example("bash > ~/.local/share/bash-completion/completions/kbit");
  if (!parser.parse()) return;
  parser.note_unused("json", "here");
  if (shell == "zsh") print("autoload -U compinit bashcompinit && compinit && bashcompinit\n");
  print(shell == "fish" ? fish_completion() : bash_completion());
}

}  // namespace kbit::cli
