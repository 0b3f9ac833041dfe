#include "cli/commands/confusion_table.h"

#include <utility>
#include <vector>

#include "base/table.h"

namespace kbit::cli {

std::string confusion_table(const RowEvaluation& result, const Terminal& terminal) {
  constexpr size_t kMaxClasses = 12;
  const std::vector<std::string>& labels = result.model.labels;
  if (labels.size() > kMaxClasses) return "--json has the confusion matrix.\n";
  TextTable table("lr");
  std::vector<std::string> header{"true \\ predicted"};
  header.insert(header.end(), labels.begin(), labels.end());
  table.add_header(header);
  for (size_t label = 0; label < labels.size(); ++label) {
    std::vector<TextTable::Cell> cells{labels[label]};
    for (const std::int64_t count : result.confusion[label])
      cells.emplace_back(std::to_string(count), count == 0 ? Style::dim : Style::plain);
    table.add_row(std::move(cells));
  }
  return table.render(terminal);
}

}  // namespace kbit::cli
