#include "train/inference/output_columns.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "train/data/messages.h"
#include "train/data/row_shaper.h"

namespace kbit::train {

OutputColumns::OutputColumns(const std::string& renames)
    : renames_(read_renames(spell_options("--rename-columns"), renames)) {
  for (const auto& [from, to] : renames_) unused_.insert(from);
}

void OutputColumns::reserve_names_of(const Json& added) {
  for (const auto& item : added.items()) reserved_.insert(normalized_name(item.key()));
}

Json OutputColumns::of(const StreamedPrompt& row) const {
  if (row.row.is_null()) return Json::object();
  if (!row.row.is_object()) return Json{{"row", row.row}};
  std::set<std::string> taken = reserved_;
  for (const auto& item : row.row.items()) taken.insert(normalized_name(item.key()));
  Json columns = Json::object();
  for (const auto& item : row.row.items()) {
    std::string name = item.key();
    if (const auto found = renames_.find(normalized_name(name)); found != renames_.end()) {
      const std::string wanted = normalized_name(found->second);
      const bool changes_only_case = wanted == found->first && !row.row.contains(found->second) &&
                                     !columns.contains(found->second);
      if (changes_only_case || taken.insert(wanted).second) name = found->second;
    }
    if (reserved_.contains(normalized_name(name))) {
      throw error("line {} of {} has the column {}, which the output adds", row.line, row.file,
                  item.key())
          .cure(R"(keep it under another name, as in --rename-columns '{{"{0}": "input_{0}"}}')",
                item.key());
    }
    columns[name] = item.value();
  }
  return columns;
}

void OutputColumns::observe(const Json& row) {
  if (unused_.empty() || !row.is_object()) return;
  for (const auto& item : row.items()) unused_.erase(normalized_name(item.key()));
}

void OutputColumns::warn_of_unused_renames() const {
  for (const std::string& name : unused_)
    log::warning("--rename-columns names the column '{}', which no row has", name);
}

}  // namespace kbit::train
