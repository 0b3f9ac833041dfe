#include "cli/parser.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "base/log.h"
#include "base/os/shell.h"
#include "base/strings.h"
#include "cli/config_file.h"
#include "cli/help.h"
#include "cli/output.h"
#include "kbit/runtime.h"

namespace kbit::cli {
namespace {

// So "-1", "---" and "-a quoted sentence" are values.
bool looks_like_option(std::string_view word) {
  const std::string_view name = word.substr(0, word.find('='));
  const size_t dashes = name.find_first_not_of('-');
  return (dashes == 1 || dashes == 2) && std::isalpha(static_cast<unsigned char>(name[dashes])) &&
         name.find_first_of(" \t\n") == std::string_view::npos;
}

std::vector<std::string> spellings(const Option& option) {
  std::vector<std::string> all{"--" + option.name};
  for (const std::string& alias : option.aliases) {
    all.push_back(alias.starts_with('-') ? alias : "--" + alias);
  }
  return all;
}

bool asks_for_help(std::span<const std::string> words) {
  return std::any_of(words.begin(), std::ranges::find(words, "--"),
                     [](const std::string& word) { return word == "--help" || word == "-h"; });
}

}  // namespace

Parser::Parser(std::string_view command, std::string_view summary,
               std::span<const std::string> words)
    : command_(fmt::format("kbit {}", command)), summary_(summary), words_(words) {}

void Parser::positional(Option option, Need need) {
  const std::string& name = option.value.placeholder;
  usage_ += need == Need::required ? " " + name : " [" + name + "]";
  argument_help_ += help_row(name, option.help, 10);
  options_.insert(options_.begin() + std::ssize(positionals_), std::move(option));
  positionals_.push_back(need);
}

void Parser::section(std::string_view title, const Options& options) {
  const std::string rows = help_rows(options);
  if (!rows.empty()) option_help_ += fmt::format("\n{}:\n{}", title, rows);
  options_.insert(options_.end(), options.begin(), options.end());
}

void Parser::example(std::string_view arguments) {
  examples_ += fmt::format("  {} {}\n", command_, arguments);
}

bool Parser::parse() {
  section("General", general_options());
  if (listing_ != nullptr) {
    std::copy_if(options_.begin() + std::ssize(positionals_), options_.end(),
                 std::back_inserter(*listing_), [](const Option& o) { return !o.help.empty(); });
    return false;
  }
  if (asks_for_help(words_)) {
    print(help());
    return false;
  }

  bool options_ended = false;
  while (!words_.empty()) {
    const std::string& word = take_word();
    if (!options_ended && word == "--") {
      options_ended = true;
    } else if (!options_ended && looks_like_option(word)) {
      read_option(word);
    } else {
      read_positional(word);
    }
  }
  if (const Given* config = assigned("config")) read_config(std::string(config->text));

  // Before any option can write a note.
  const Given* quiet = assigned("quiet");
  if (quiet != nullptr && read_bool(*quiet)) set_log_level(LogLevel::warning);
  for (const auto& [option, given] : assignments_) option->value.store(given);

  for (size_t i = 0; i < positionals_.size(); ++i) {
    if (positionals_[i] == Need::required && assigned(options_[i].name) == nullptr) {
      throw UsageError(options_[i].value.placeholder + " is missing",
                       fmt::format("use `{}{}`, in that order", command_, usage_));
    }
  }
  return true;
}

void Parser::note_unused(std::span<const std::string_view> names, std::string_view when) const {
  for (const std::string_view name : names) note_unused(name, when);
}

void Parser::note_unused(const Options& options, std::string_view when) const {
  for (const Option& option : options) note_unused(option.name, when);
}

void Parser::note_unused(std::string_view name, std::string_view when) const {
  if (const Given* given = assigned(name))
    log::info("note: {} has no effect {}", given->name, when);
}

std::string Parser::command_line(std::initializer_list<std::string_view> left_out,
                                 std::initializer_list<std::string_view> paths) const {
  constexpr size_t kWidth = 90;
  std::vector<std::string> parts;
  for (const auto& [option, given] : assignments_) {
    const std::string& name = option->name;
    if (name == "config" || std::ranges::count(left_out, name) > 0) continue;
    std::string text = given.text;
    // Some options take a file or its JSON.
    if (std::ranges::count(paths, name) > 0 &&
        !(option->value.placeholder.ends_with("JSON") && trim(text).starts_with('{'))) {
      text = name;
      for (char& c : text) c = c == '-' ? '_' : static_cast<char>(std::toupper(c));
    }
    const std::string value = shell_quoted(text);
    const bool has_dash = looks_like_option(text);
    if (option == options_.data() && !positionals_.empty() && !has_dash) {
      parts.insert(parts.begin(), value);
    } else if (option->value.arity == Arity::toggle) {
      parts.push_back((given.text == "true" ? "--" : "--no-") + name);
    } else {
      parts.push_back(fmt::format("--{}{}{}", name, has_dash ? '=' : ' ', value));
    }
  }
  std::string lines = command_;
  size_t line_start = 0;
  for (const std::string& part : parts) {
    if (lines.size() - line_start + part.size() > kWidth) {
      line_start = lines.size();
      lines += " \\\n ";
    }
    lines += " " + part;
  }
  return lines;
}

Options Parser::general_options() {
  const auto read_by_parser = [](const Given&) {};
  return {
      {"json", toggle(json_), "Print the result as one JSON object"},
      {"config",
       {Arity::one, "FILE", read_by_parser},
       "Read options from YAML or JSON; the command line wins"},
      {"quiet", {Arity::toggle, "", read_by_parser}, "Log only warnings and errors", {"-q"}},
      {"help", no_effect(Arity::toggle), "Show this help", {"-h"}},
  };
}

std::string Parser::help() const {
  std::string page = fmt::format("{}.\n\nUsage: {}{} [OPTIONS]\n", summary_, command_, usage_);
  if (!argument_help_.empty()) page += "\n" + argument_help_;
  page += option_help_;
  if (!examples_.empty()) page += "\nExamples:\n" + examples_;
  return page + "\nA switch is --x, --no-x or --x true|false. Names take - and _ alike.\n";
}

const std::string& Parser::take_word() {
  return std::exchange(words_, words_.subspan(1)).front();
}

Parser::Match Parser::find(std::string spelling, const std::string& shown) const {
  std::ranges::replace(spelling, '_', '-');
  std::vector<std::string> known;
  for (const Option& option : options_) {
    for (const std::string& name : spellings(option)) {
      if (name == spelling) return {&option, false};
      known.push_back(name);
      if (option.value.arity != Arity::toggle || !name.starts_with("--")) continue;
      known.push_back("--no-" + name.substr(2));
      if (known.back() == spelling) return {&option, true};
    }
  }
  const auto guess = nearest(spelling, known);
  throw UsageError(fmt::format("unknown option {}", shown),
                   guess ? fmt::format("did you mean {}?", *guess)
                         : fmt::format("`{} --help` lists the options", command_));
}

void Parser::assign(Match match, Given given) {
  const Option& option = *match.option;
  if (option.value.arity == Arity::toggle) {
    given.text = read_bool(given) != match.negated ? "true" : "false";
    given.bare = given.bare || match.negated;
  }
  if (const Given* earlier = assigned(option.name)) {
    if (earlier->from_file != given.from_file) return;
    if (option.value.arity != Arity::several) {
      if (earlier->text == given.text) return;
      throw contradiction(earlier->describe(), given.describe());
    }
  }
  assignments_.push_back({&option, std::move(given)});
}

void Parser::read_option(const std::string& word) {
  const size_t equals = word.find('=');
  const std::string name = word.substr(0, equals);
  const Match match = find(name, name);
  if (equals != std::string::npos) return assign(match, {name, word.substr(equals + 1)});

  const Value& value = match.option->value;
  if (value.arity == Arity::toggle) {
    // Other spellings of truth, such as "no", are likelier to be a prompt.
    const std::string next = words_.empty() ? "" : ascii_lower(words_.front());
    if (next == "true" || next == "false") return assign(match, {name, take_word()});
    return assign(match, {.name = name, .text = "true", .bare = true});
  }

  const auto value_follows = [&] {
    return !words_.empty() && words_.front() != "--" && !looks_like_option(words_.front());
  };
  if (!value_follows()) {
    if (value.arity == Arity::optional) {
      return assign(match, {.name = name, .text = "true", .bare = true});
    }
    throw UsageError(name + " needs a value",
                     fmt::format("write {0} VALUE, or {0}=VALUE if it starts with a dash", name));
  }
  do {
    assign(match, {name, take_word()});
  } while (value.arity == Arity::several && value_follows());
}

void Parser::read_positional(const std::string& word) {
  for (size_t i = 0; i < positionals_.size(); ++i) {
    const Option& option = options_[i];
    if (assigned(option.name) == nullptr) {
      return assign({&option, false}, {option.value.placeholder, word});
    }
  }
  throw UsageError(fmt::format("unexpected argument '{}'", word),
                   fmt::format("use `{0}{1}`, with quotes around text that holds spaces; all else "
                               "needs an option, which `{0} --help` lists",
                               command_, usage_));
}

void Parser::read_config(const std::string& path) {
  std::vector<Assignment> nulls;
  for (const auto& [key, values] : read_config_file(path)) {
    const std::string name = fmt::format("{} in {}", key, path);
    const Match match = find("--" + key, name);
    if (match.option->name == "config") {
      throw UsageError(path + " names another config file", "put all the options in one file");
    }
    if (values.size() > 1 && match.option->value.arity != Arity::several) {
      throw UsageError(name + " takes one value, not a list");
    }
    for (const std::string& value : values) {
      assign(match, {.name = name, .text = value, .from_file = true});
    }
    // A null under an older name is only that name's default.
    const std::string& if_null = match.option->value.if_null;
    if (values.empty() && !if_null.empty() && replace_all(key, "_", "-") == match.option->name)
      nulls.push_back({match.option, {.name = name, .text = if_null, .from_file = true}});
  }
  for (Assignment& null : nulls) {
    if (assigned(null.option->name) == nullptr) assignments_.push_back(std::move(null));
  }
}

const Given* Parser::assigned(std::string_view name) const {
  for (const auto& [option, given] : assignments_) {
    if (option->name == name) return &given;
  }
  return nullptr;
}

}  // namespace kbit::cli
