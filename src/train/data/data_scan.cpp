#include "train/data/data_scan.h"

#include <functional>

#include <fmt/format.h>

#include "base/json_numbers.h"
#include "base/message.h"
#include "base/progress.h"
#include "base/strings.h"
#include "train/data/drop_report.h"
#include "train/data/skip_flags.h"

namespace kbit::train {
namespace {

/// Whether one of the first rows of `file` has the columns that `options` name.
bool has_named_columns(const DataFile& file, const DataOptions& options) {
  constexpr int kRowsLookedAt = 1000;
  struct SeenEnough : std::exception {};
  bool is_found = false;
  int rows = 0;
  const auto look_at = [&](Record record) {
    std::vector<std::string> columns;
    try {
      const Json row = std::move(record).row(options.compat);
      for (const auto& [name, value] : row.items()) columns.push_back(name);
    } catch (const Error&) {
      columns.clear();
    }
    is_found = matches_schema(columns, options);
    if (is_found || ++rows == kRowsLookedAt) throw SeenEnough();
  };
  try {
    read_rows(file, options, {look_at, [](const std::string&) {}});
  } catch (const SeenEnough&) {
    return is_found;
  } catch (const Error&) {
    // The file may not be a table at all. If it is broken, the scan reports that.
    return is_found;
  }
  return false;
}

struct ScannedRow : ParsedRow {
  explicit ScannedRow(ParsedRow row) : ParsedRow(std::move(row)), key(sample) {}

  RowKey key;
};

std::uint64_t hash_of_answer(const Sample& sample) {
  const auto* chat = std::get_if<ChatSample>(&sample);
  return std::hash<std::string>()(chat != nullptr ? dump_json(chat->messages.back())
                                                  : std::get<TextSample>(sample).completion);
}

}  // namespace

void mark_files_for_detection(DataFiles& files, const DataOptions& options) {
  if (!names_columns(options) || options.compat == CompatVersion::v1) return;
  std::vector<DataFile*> others;
  for (std::vector<DataFile>* side : {&files.train, &files.held_out}) {
    for (DataFile& file : *side) {
      if (!has_named_columns(file, options)) others.push_back(&file);
    }
  }
  // A column that no file has is a mistake, unless the name was recorded by a run with more files.
  if (others.size() == files.train.size() + files.held_out.size() && !options.only_held_out) return;
  for (DataFile* file : others) file->detects_schema = true;
}

RowKeys DataScan::add(std::span<const DataFile> files, const std::string& name,
                      const DataOptions& options, ThreadPool& pool,
                      std::vector<std::string>& notices) {
  RowKeys keys;
  DropReport drops(name, options);
  std::map<const DataFile*, ZeroLabels> labels;
  Progress progress("reading rows", 0, Progress::Unit::items);
  const auto read = [](const RowPlace& place, const Json& row) {
    return ScannedRow(read_sample(row, *place.options));
  };
  const auto collect = [&](const RowPlace& place, const std::variant<ScannedRow, Error>& outcome) {
    progress.advance(1);
    keys.emplace_back();
    const auto* row = std::get_if<ScannedRow>(&outcome);
    if (row == nullptr) {
      drops.drop_as_bad(place, std::get<Error>(outcome));
      return drops.abort_if_all_bad();
    }
    if (!row->skip_reason.empty()) return drops.drop_as_skipped(place, row->skip_reason);
    keys.back() = row->key;
    drops.keep(place);
    note(*row);
    if (!row->label.is_null())
      labels[place.file].add(row->label, hash_of_answer(row->sample), place.line);
  };
  const std::vector<std::string> own = stream_rows(files, options, pool, read, collect);
  drops.require_every_file();
  drops.require_enough_rows();
  for (const auto& [file, zeros] : labels) zeros.require_classes(file->name());
  notices.insert(notices.end(), own.begin(), own.end());
  return keys;
}

void DataScan::report(const ModelText& model, std::vector<std::string>& notices) const {
  std::vector<std::string> schemas;
  bool has_preferences = false;
  for (const auto& [schema, rows] : schemas_) {
    schemas.push_back(fmt::format("{} ({})", schema, counted(rows, "row")));
    has_preferences = has_preferences || is_preference(schema);
  }
  if (schemas.size() > 1)
    notices.push_back(fmt::format("the rows differ in schema: {}", fmt::join(schemas, "; ")));
  if (has_preferences)
    notices.emplace_back(
        "preference rows are trained on the `chosen` answer alone, as ordinary examples");
  if (!raw_answer_column_.empty() && model.chat) {
    notices.push_back(format_message(
        "prompt and {0} are trained as plain text, which `kbit run --raw` sends; to train them "
        "as a chat, give --prompt-field 'prompt' --completion-field '{0}'",
        raw_answer_column_));
  }
  if (!unused_.empty())
    notices.push_back(fmt::format("these columns are not used: {}", fmt::join(unused_, ", ")));
}

void DataScan::note(const ParsedRow& row) {
  // The list is capped, since rows that are keyed by their own ids would fill the screen.
  constexpr size_t kMaxUnused = 40;
  ++schemas_[row.schema];
  for (const std::string& column : row.unused)
    unused_.insert(unused_.size() < kMaxUnused || unused_.contains(column) ? column : "~others");
  if (const auto* chat = std::get_if<ChatSample>(&row.sample)) {
    has_chats = true;
    needs.add(*chat);
  } else if (!std::get<TextSample>(row.sample).prompt.empty()) {
    raw_answer_column_ = row.schema.substr(row.schema.rfind(' ') + 1);
  }
}

}  // namespace kbit::train
