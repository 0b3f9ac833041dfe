#include "options/option.h"

#include <array>

#include "base/strings.h"

namespace kbit::options {

std::string Given::describe() const {
  if (bare) return name;
  if (source == Source::config_file) return fmt::format("{} ({})", name, text);
  if (source == Source::command_line) return name + " " + text;
  if (text == "true" || text == "false") return name + (text == "true" ? "=True" : "=False");
  return to_number<double>(text) ? name + "=" + text : fmt::format("{}=\"{}\"", name, text);
}

UsageError Given::invalid(std::string_view expected) const {
  return UsageError(fmt::format("{} takes {}, not '{}'", name, expected, text));
}

std::string_view name_of(Type type) {
  constexpr std::array kNames{"flag",  "integer",      "number",  "size", "text",  "dtype",
                              "path",  "path_or_flag", "json",    "any",  "texts", "datasets",
                              "names", "numbers",      "rewards", "data"};
  static_assert(kNames.size() == static_cast<size_t>(Type::data) + 1);
  return kNames[static_cast<size_t>(type)];
}

std::vector<std::string> Option::spellings() const {
  std::vector<std::string> all{"--" + name};
  for (const std::string& alias : traits.aliases)
    all.push_back(alias.starts_with('-') ? alias : "--" + alias);
  return all;
}

std::vector<std::string> Option::keywords() const {
  std::vector<std::string> all;
  for (const std::string& spelling : spellings()) {
    if (spelling.starts_with("--") && !traits.python_parameter)
      all.push_back(replace_all(spelling.substr(2), "-", "_"));
  }
  return all;
}

std::string Option::description() const {
  std::string list;
  for (const std::string& choice : value.choices)
    list += (list.empty() ? "" : &choice == &value.choices.back() ? " or " : ", ") + choice;
  return replace_all(help, "{}", list);
}

std::string Option::default_text() const {
  if (traits.required) return "required";
  if (!traits.default_text.empty()) return traits.default_text;
  const std::string initial = value.show();
  if (value.type == Type::flag) return initial == "true" ? "on" : "off";
  return initial.empty() ? "none" : initial;
}

std::string Option::help_line() const {
  return fmt::format("{} ({}{})", description(),
                     traits.required ? "" : "default: ", default_text());
}

}  // namespace kbit::options
