#include "options/keyword_spelling.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <mutex>

#include "base/strings.h"
#include "options/tables.h"

namespace kbit::options {
namespace {

const Option* python_option(std::string_view name) {
  for (const NamedTable& named : python_tables()) {
    for (const Group& group : named.table) {
      const auto found = std::ranges::find(group.rows, name, &Option::name);
      if (found != group.rows.end()) return &*found;
    }
  }
  return nullptr;
}

/// Writes the value of `value`'s option as Python does. `rest` is the message after the option's
/// name. If a value follows there, it is taken from `rest`.
std::string take_python_value(const Value& value, std::string_view& rest) {
  const std::string_view word =
      rest.starts_with(' ') ? rest.substr(1, rest.find_first_of(" ,;)", 1) - 1) : "";
  // A literal that ends after the name and a space gets its value appended by the caller.
  if (rest == " ") {
    rest = {};
    return "";
  }
  if (value.type == Type::flag) {
    if (word == "true" || word == "false") rest.remove_prefix(1 + word.size());
    return word == "false" ? "False" : "True";
  }
  if (!value.choices.empty() && (word == "{}" || std::ranges::count(value.choices, word) > 0)) {
    rest.remove_prefix(1 + word.size());
    return fmt::format("\"{}\"", word);
  }
  // A placeholder, a quotation or a number is the value.
  const auto first = static_cast<unsigned char>(word.empty() ? ' ' : word.front());
  if (first == '{' || first == '\'' || std::isupper(first) || std::isdigit(first))
    rest.remove_prefix(1);
  return "";
}

/// Respells the option at the start of `rest`, and takes it from there.
std::string take_option(std::string_view& rest) {
  // The caller formats the first part of a name such as --{}-steps, so it cannot be looked up.
  const bool is_pattern = rest.starts_with("--{");
  const size_t end = rest.find_first_not_of("-abcdefghijklmnopqrstuvwxyz0123456789",
                                            is_pattern ? rest.find('}') + 1 : 0);
  const std::string_view spelling = rest.substr(0, end);
  rest.remove_prefix(spelling.size());
  if (is_pattern) return replace_all(spelling.substr(2), "-", "_") + "=";
  const bool negated = spelling.starts_with("--no-");
  const Option* option = python_option(spelling.substr(negated ? 5 : 2));
  if (option == nullptr) return std::string(spelling);
  const std::string value = negated ? "False" : take_python_value(option->value, rest);
  return fmt::format("{}={}", replace_all(option->name, "-", "_"), value);
}

std::string respell(std::string_view rest) {
  std::string spelled;
  for (bool in_backticks = false; !rest.empty();) {
    if (!in_backticks && rest.starts_with("--")) {
      const bool is_subject = spelled.empty();
      spelled += take_option(rest);
      // Without a value, the sentence goes on as in "max_tokens is 0".
      if (is_subject && spelled.ends_with('=') && rest.starts_with(' ')) spelled.pop_back();
      continue;
    }
    if (rest.front() == '`') in_backticks = !in_backticks;
    spelled += rest.front();
    rest.remove_prefix(1);
  }
  return spelled;
}

}  // namespace

const std::string& spell_as_keywords(std::string_view literal) {
  static std::mutex mutex;
  // Never destroyed, since other threads may still log while the process exits.
  static auto& spelled = *new std::map<std::string, std::string, std::less<>>();
  const std::lock_guard lock(mutex);
  const auto found = spelled.find(literal);
  if (found != spelled.end()) return found->second;
  return spelled.emplace(literal, respell(literal)).first->second;
}

}  // namespace kbit::options
