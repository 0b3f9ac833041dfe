#include "cli/parser.h"

#include <algorithm>
#include <cctype>
#include <optional>
#include <utility>

#include "base/log.h"
#include "base/os/shell.h"
#include "base/strings.h"
#include "cli/config/config_formats.h"
#include "cli/help.h"
#include "kbit/runtime.h"
#include "options/values.h"

namespace kbit::cli {
namespace {

using options::Given;
using options::Option;
using options::Type;

/// "-1", "---" and "-a quoted sentence" do not look like options, so they can be values.
bool looks_like_option(std::string_view word) {
  const std::string_view name = word.substr(0, word.find('='));
  const size_t dashes = name.find_first_not_of('-');
  return (dashes == 1 || dashes == 2) && std::isalpha(static_cast<unsigned char>(name[dashes])) &&
         name.find_first_of(" \t\n") == std::string_view::npos;
}

bool is_path(Type type, std::string_view text) {
  // A JSON option may also take the name of a file.
  return type == Type::path || type == Type::data ||
         (type == Type::json && !trim(text).starts_with('{'));
}

/// Replaces a reward function's command, file or model by a placeholder.
std::string without_private_argument(const std::string& reward) {
  if (reward.starts_with("exec:")) return "exec:COMMAND";
  if (reward.starts_with("json_schema:")) return "json_schema:FILE";
  return reward.starts_with("regex:") || reward.find('/') == std::string::npos ? reward : "MODEL";
}

}  // namespace

Parser::Parser(std::string_view command, options::Table bound, std::span<const std::string> words)
    : Reader(std::move(bound)), command_(fmt::format("kbit {}", command)), words_(words) {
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
  ConfigReport config = read_config(*this, command_);

  // The log level is set first, since storing an option can log a note.
  const Given* quiet = given("quiet");
  if (quiet != nullptr && options::read_bool(*quiet)) set_log_level(LogLevel::warning);
  store(&config.mistakes);
  config.throw_mistakes();
  config.log();

  for (const Option* option : rows()) {
    if (option->traits.positional && option->traits.required && given(option->name) == nullptr) {
      throw UsageError(option->value.placeholder + " is missing",
                       fmt::format("use `{}{}`, in that order", command_, usage_of(table())));
    }
  }
  for (const auto& [option, value] : unmet_needs())
    note_unused(option->name, "without --" + option->traits.needs);
}

std::string Parser::command_line(std::initializer_list<std::string_view> left_out) const {
  constexpr size_t kWidth = 90;
  std::vector<std::string> parts;
  for (const auto& [option, value] : assignments()) {
    const std::string& name = option->name;
    if (name == "config" || name == "config-format" || std::ranges::count(left_out, name) > 0)
      continue;
    std::string text = value.text;
    if (option->value.type == Type::rewards) text = without_private_argument(text);
    if (option->traits.is_private || is_path(option->value.type, text)) {
      text = name;
      for (char& c : text) c = c == '-' ? '_' : static_cast<char>(std::toupper(c));
    }
    const bool has_dash = looks_like_option(text);
    if (option == rows().front() && option->traits.positional && !has_dash) {
      parts.insert(parts.begin(), shell_quoted(text));
    } else if (option->value.type == Type::flag) {
      parts.push_back((text == "true" ? "--" : "--no-") + name);
    } else {
      parts.push_back(fmt::format("--{}{}{}", name, has_dash ? '=' : ' ', shell_quoted(text)));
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

const std::string& Parser::take_word() {
  return std::exchange(words_, words_.subspan(1)).front();
}

void Parser::read_option(const std::string& word) {
  const size_t equals = word.find('=');
  const std::string name = word.substr(0, equals);
  const std::optional<Match> found = find(name);
  if (!found) throw unknown_option(name, suggest(name), command_);
  const Match match = *found;
  if (equals != std::string::npos) return assign(match, {name, word.substr(equals + 1)});

  const Given alone{.name = name, .text = "true", .bare = true};
  const Type type = match.option->value.type;
  if (type == Type::flag) {
    // Other boolean words, such as "no", are more likely to be a prompt.
    const std::string next = words_.empty() ? "" : ascii_lower(words_.front());
    return assign(match, next == "true" || next == "false" ? Given{name, take_word()} : alone);
  }

  const auto value_follows = [&] {
    return !words_.empty() && words_.front() != "--" && !looks_like_option(words_.front());
  };
  if (!value_follows()) {
    if (type == Type::path_or_flag) return assign(match, alone);
    throw UsageError(name + " needs a value",
                     fmt::format("write {0} VALUE, or {0}=VALUE if it starts with a dash", name));
  }
  do {
    assign(match, {name, take_word()});
  } while (options::is_list(type) && value_follows());
}

void Parser::read_positional(const std::string& word) {
  for (const Option* option : rows()) {
    const bool has_room = options::is_list(option->value.type) || given(option->name) == nullptr;
    if (option->traits.positional && has_room)
      return assign({option}, {option->value.placeholder, word});
  }
  throw UsageError(fmt::format("unexpected argument '{}'", word),
                   fmt::format("use `{0}{1}`, with quotes around text that holds spaces; all else "
                               "needs an option, which `{0} --help` lists",
                               command_, usage_of(table())));
}

}  // namespace kbit::cli
