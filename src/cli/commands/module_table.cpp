#include "cli/commands/module_table.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <map>
#include <tuple>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/strings.h"
#include "cli/output.h"

namespace kbit::cli {
namespace {

/// A group of modules whose paths are `before`, a number, and `after`.
struct ModuleGroup {
  const ModuleInfo* first = nullptr;
  std::string before;
  /// This is empty if the path is just `before`.
  std::vector<int> numbers;
  std::string after;
  std::uint64_t bytes = 0;
};

/// Splits the path at its last number, which is an expert's index or else a layer's.
ModuleGroup group_of_one(const ModuleInfo& module) {
  constexpr size_t kMaxDigits = 9;
  const std::string& path = module.name;
  ModuleGroup group{.first = &module, .before = path, .bytes = module.bytes};
  for (size_t first = 0; first < path.size();) {
    const size_t end = std::min(path.find('.', first), path.size());
    const std::string part = path.substr(first, end - first);
    if (!part.empty() && part.size() <= kMaxDigits &&
        part.find_first_not_of("0123456789") == std::string::npos) {
      group = {&module, path.substr(0, first), {std::stoi(part)}, path.substr(end), module.bytes};
    }
    first = end + 1;
  }
  return group;
}

/// Groups the modules that differ only in that number, in the order of their first members.
std::vector<ModuleGroup> group_modules(std::span<const ModuleInfo> modules) {
  using GroupKey = std::tuple<std::string, std::string, std::vector<std::int64_t>, std::string,
                              std::string, std::string>;
  std::map<GroupKey, size_t> places;
  std::vector<ModuleGroup> groups;
  for (const ModuleInfo& module : modules) {
    ModuleGroup one = group_of_one(module);
    if (!one.numbers.empty()) {
      const auto [place, is_new] = places.try_emplace(
          {one.before, one.after, module.shape, module.storage, module.reason, module.device},
          groups.size());
      if (!is_new) {
        groups[place->second].numbers.push_back(one.numbers.front());
        groups[place->second].bytes += one.bytes;
        continue;
      }
    }
    groups.push_back(std::move(one));
  }
  return groups;
}

std::string folded_name(const ModuleGroup& group) {
  const std::vector<int>& numbers = group.numbers;
  if (numbers.size() < 2) return group.first->name;
  std::vector<std::string> runs;
  for (size_t first = 0; first < numbers.size();) {
    size_t last = first;
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    runs.push_back(last == first ? std::to_string(numbers[first])
                                 : fmt::format("{}-{}", numbers[first], numbers[last]));
    first = last + 1;
  }
  // Hybrid models and mixes of types have dozens of runs, which would make every line wide.
  constexpr std::ptrdiff_t kMaxRuns = 4;
  if (std::ssize(runs) > kMaxRuns) {
    runs.erase(runs.begin() + kMaxRuns - 1, runs.end() - 1);
    runs[kMaxRuns - 2] = "...";
  }
  return fmt::format("{}{{{}}}{}", group.before, fmt::join(runs, ","), group.after);
}

std::vector<ModuleInfo> folded(std::span<const ModuleInfo> modules) {
  std::vector<ModuleInfo> lines;
  for (const ModuleGroup& group : group_modules(modules)) {
    lines.push_back(*group.first);
    lines.back().name = folded_name(group);
    lines.back().bytes = group.bytes;
  }
  return lines;
}

}  // namespace

std::string module_table(std::span<const ModuleInfo> modules, bool fold) {
  using Row = std::array<std::string, 6>;
  std::vector<Row> rows{Row{"module", "shape", "storage", "size", "device", "why"}};
  for (const ModuleInfo& module :
       fold ? folded(folded(modules)) : std::vector(modules.begin(), modules.end())) {
    rows.push_back({printable(module.name), fmt::format("{}", fmt::join(module.shape, " x ")),
                    module.storage, module.bytes == 0 ? "shared" : format_bytes(module.bytes),
                    module.device, printable(module.reason)});
  }

  std::array<size_t, 5> widths{};
  for (const Row& row : rows) {
    for (size_t i = 0; i < widths.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  const bool is_split = std::ranges::any_of(
      modules, [&](const ModuleInfo& module) { return module.device != modules.front().device; });
  std::string table;
  for (const Row& row : rows) {
    table += fmt::format("{:{}}  {:{}}  {:{}}  {:>{}}  {}{}\n", row[0], widths[0], row[1],
                         widths[1], row[2], widths[2], row[3], widths[3],
                         is_split ? fmt::format("{:{}}  ", row[4], widths[4]) : "", row[5]);
  }
  return table;
}

}  // namespace kbit::cli
