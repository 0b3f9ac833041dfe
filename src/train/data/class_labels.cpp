#include "train/data/class_labels.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <set>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "train/data/messages.h"
#include "train/data/skip_flags.h"

namespace kbit::train {
namespace {

/// Larger integers are codes, such as years, and not the indices of classes.
constexpr int kMaxClassIndex = 999;
constexpr size_t kMaxClasses = 10'000;

std::optional<int> class_index_in(const std::string& label) {
  const std::optional<int> index = to_number<int>(label);
  if (!index || *index < 0 || *index > kMaxClassIndex || std::to_string(*index) != label) return {};
  return index;
}

}  // namespace

std::string read_class_label(const Json& value, const std::string& column) {
  if (value.is_structured()) {
    throw error("{} is a JSON {}, where one class is expected", column, value.type_name())
        .cure("give each row one label, since multi-label classification is not supported");
  }
  std::string label(trim(read_text(value, column, kCurrentCompatVersion)));
  if (label.empty()) throw error("{} is empty", column);
  const std::optional<long double> number = number_in_cell(value);
  // An exponent or leading zeros make a code such as 1e5 or 007, which stays as it is.
  if (!number || label.find('.') == std::string::npos) return label;
  if (*number != std::floor(*number)) {
    throw error("{} is {}, which is no class", column, shortened(label))
        .cure("give names or whole numbers, since regression is not supported");
  }
  return fmt::format("{:.0f}", *number);
}

void ClassLabels::add(const std::string& label, const std::string& name) {
  std::string& known = labels_[label].name;
  if (!name.empty() && !known.empty() && name != known) {
    throw error("the label {} is named both '{}' and '{}'", shortened(label), shortened(known),
                shortened(name))
        .cure("choose the column of labels with --completion-field");
  }
  if (known.empty()) known = name;
  if (labels_.size() > kMaxClasses) {
    throw error("the rows have more than {} different labels", kMaxClasses)
        .cure("choose a column of classes with --completion-field");
  }
}

void ClassLabels::number(const std::vector<std::string>& known) {
  if (!known.empty()) return number_as(known);
  if (labels_.size() < 2) {
    throw error("all rows have the same label").cure("give rows of two classes or more");
  }
  std::vector<std::string> sorted;
  sorted.reserve(labels_.size());
  for (const auto& [label, entry] : labels_) sorted.push_back(label);
  const bool are_indices = std::ranges::all_of(
      sorted, [](const std::string& label) { return class_index_in(label).has_value(); });
  std::ranges::stable_sort(sorted, {},
                           [](const std::string& label) { return to_number<std::int64_t>(label); });
  for (const std::string& label : sorted) {
    // An index that no row has is still a class.
    while (are_indices && std::ssize(names_) < class_index_in(label))
      names_.push_back(std::to_string(names_.size()));
    Label& entry = labels_.at(label);
    entry.index = static_cast<int>(names_.size());
    names_.push_back(entry.name.empty() ? label : entry.name);
  }
  if (std::set<std::string>(names_.begin(), names_.end()).size() < names_.size()) {
    throw error("two labels have the same name")
        .cure("choose the column of labels with --completion-field");
  }
}

void ClassLabels::number_as(const std::vector<std::string>& known) {
  names_ = known;
  const auto find = [&](const std::string& name) -> std::optional<int> {
    auto found = std::ranges::find(known, name);
    if (found == known.end()) found = std::ranges::find(known, ascii_lower(name), ascii_lower);
    if (name.empty() || found == known.end()) return {};
    return static_cast<int>(found - known.begin());
  };
  // Where the classes are named by numbers, a number is a name and never an index.
  const bool takes_indices = std::ranges::any_of(
      known, [](const std::string& name) { return !to_number<std::int64_t>(name); });
  for (auto& [label, entry] : labels_) {
    std::optional<int> index = find(entry.name);
    if (!index) index = find(label);
    if (!index && takes_indices) index = to_number<int>(label);
    if (!index || *index < 0 || *index >= std::ssize(known)) {
      throw error("the label '{}' is none of the classifier's classes [{}]", shortened(label),
                  first_few(known))
          .cure("give labels that are those classes' names, or their indices from 0");
    }
    entry.index = *index;
  }
}

int ClassLabels::index_of(const std::string& label) const {
  const auto found = labels_.find(label);
  if (found == labels_.end()) throw error("the file changed while it was read");
  return found->second.index;
}

}  // namespace kbit::train
