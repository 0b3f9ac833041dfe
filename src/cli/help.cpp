#include "cli/help.h"

#include <algorithm>
#include <utility>

namespace kbit::cli {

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

std::string help_rows(const Options& options) {
  constexpr size_t kColumn = 28;
  std::string rows;
  for (const Option& option : options) {
    if (option.help.empty()) continue;
    std::string term;
    for (const std::string& alias : option.aliases) {
      if (alias.starts_with('-')) term += alias + ", ";
    }
    term += "--" + option.name;
    if (!option.value.placeholder.empty()) term += " " + option.value.placeholder;
    rows += help_row(term, option.help, kColumn);
  }
  return rows;
}

}  // namespace kbit::cli
