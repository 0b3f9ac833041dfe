#include "train/data/data_scan.h"

#include <functional>
#include <utility>

#include <fmt/format.h>

#include "base/json_numbers.h"
#include "base/message.h"
#include "base/progress.h"
#include "base/strings.h"
#include "train/data/drop_report.h"
#include "train/data/skip_flags.h"

namespace kbit::train {
namespace {

/// Whether `test` holds for one of the first rows of `file`. It may throw an Error to say no.
bool any_first_row(const DataFile& file, const DataOptions& options,
                   const std::function<bool(Json)>& test) {
  constexpr int kRowsLookedAt = 1000;
  struct SeenEnough : std::exception {};
  bool is_found = false;
  int rows = 0;
  const auto look_at = [&](Record record) {
    try {
      is_found = test(std::move(record).row(options.compat));
    } catch (const Error&) {
      is_found = false;
    }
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

bool has_rows_of_kind(const DataFile& file, const DataOptions& run, RowKind kind) {
  DataOptions options = file.options_for(run);
  options.kind = kind;
  const RowReader reader(options);
  return any_first_row(file, options, [&](Json row) {
    reader.read(std::move(row));
    return true;
  });
}

/// Whether a template has a backslash and an n, which no string literal turns into a line break.
bool has_escaped_line_break(const std::string& source) {
  return source.find("\\n") != std::string::npos &&
         source.find_first_of("'\"") == std::string::npos;
}

std::string plain_text_notice(const ParsedRow& row) {
  if (row.rejected || row.schema == "prompt") {
    return format_message(
        "the prompts are read as plain text, as in TRL and `kbit run --raw`; to read them as "
        "chats, give --prompt-field 'prompt'");
  }
  return format_message(
      "prompt and {0} are trained as plain text, which `kbit run --raw` sends; to train them as a "
      "chat, give --prompt-field 'prompt' --completion-field '{0}'",
      row.schema.substr(row.schema.rfind(' ') + 1));
}

Error method_not_named(const RowPlace& place) {
  return error("{} holds preference pairs, which can be trained in two ways", place.file->name())
      .cure(
          "give --method dpo to prefer each chosen answer to its rejected one, or --method sft to "
          "learn the chosen answers alone");
}

struct ScannedRow : ParsedRow {
  explicit ScannedRow(ParsedRow row) : ParsedRow(std::move(row)), key(sample) {}

  RowKey key;
  std::uint64_t content = 0;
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
  bool is_found = false;
  for (std::vector<DataFile>* side : {&files.train, &files.held_out}) {
    for (DataFile& file : *side) {
      if (!file.has_run_columns) continue;
      const RowReader reader(file.options_for(options));
      const auto has_columns = [&](Json row) { return reader.has_columns(std::move(row)); };
      if (any_first_row(file, reader.options(), has_columns)) {
        is_found = true;
      } else {
        others.push_back(&file);
      }
    }
  }
  // A column that no file has is a mistake, unless the name was recorded by a run with more files.
  if (!is_found && !options.only_held_out) return;
  for (DataFile* file : others) {
    ColumnOptions& columns = file->source;
    columns.prompt_field = columns.completion_field = columns.dataset_text_field = "";
    columns.prompt_template = columns.completion_template = "";
  }
}

bool has_only_prompts(const DataFile& file, const DataOptions& options) {
  return !has_rows_of_kind(file, options, RowKind::answers) &&
         has_rows_of_kind(file, options, RowKind::prompts);
}

bool has_pairs(const DataFile& file, const DataOptions& options) {
  return has_rows_of_kind(file, options, RowKind::pairs);
}

ScannedRows DataScan::add(std::span<const DataFile> files, const std::string& name,
                          const DataOptions& options, ThreadPool& pool,
                          std::vector<std::string>& notices) {
  ScannedRows rows{.file_rows = std::vector<std::int64_t>(files.size())};
  RowKeys& keys = rows.keys;
  DropReport drops(name, options);
  std::map<const DataFile*, ZeroLabels> labels;
  Progress progress("reading rows", 0, Progress::Unit::items);
  const auto read = [&](const RowPlace& place, Json json) {
    const std::uint64_t content =
        options.dataset_exact_deduplication ? hash_text(0, dump_json(json)) : 0;
    ScannedRow row(place.reader->read(std::move(json)));
    row.content = content;
    return row;
  };
  const auto collect = [&](const RowPlace& place, const std::variant<ScannedRow, Error>& outcome) {
    progress.advance(1);
    keys.emplace_back();
    ++rows.file_rows[place.file - files.data()];
    const auto* row = std::get_if<ScannedRow>(&outcome);
    if (row == nullptr) {
      drops.drop_as_bad(place, std::get<Error>(outcome));
      return drops.abort_if_all_bad();
    }
    if (!row->skip_reason.empty()) return drops.drop_as_skipped(place, row->skip_reason);
    if (row->omits_rejected && options.refuses_pairs) throw method_not_named(place);
    keys.back() = row->key;
    if (options.dataset_exact_deduplication) rows.contents.emplace_back(place.index, row->content);
    drops.keep(place);
    note(*row, place.reader->options());
    if (options.kind == RowKind::answers && !row->label.is_null())
      labels[place.file].add(row->label, hash_of_answer(row->sample), place.line);
  };
  const std::vector<std::string> own = stream_rows(files, options, pool, read, collect);
  drops.require_every_file();
  drops.require_enough_rows();
  for (const auto& [file, zeros] : labels) zeros.require_classes(file->name());
  notices.insert(notices.end(), own.begin(), own.end());
  return rows;
}

void DataScan::report(const ModelText& model, std::vector<std::string>& notices) const {
  std::vector<std::string> schemas;
  schemas.reserve(schemas_.size());
  for (const auto& [schema, rows] : schemas_)
    schemas.push_back(fmt::format("{} ({})", schema, counted(rows, "row")));
  if (schemas.size() > 1)
    notices.push_back(fmt::format("the rows differ in schema: {}", fmt::join(schemas, "; ")));
  if (trains_on_chosen_)
    notices.emplace_back(
        "preference rows are trained on the `chosen` answer alone, as ordinary examples");
  if (!plain_text_notice_.empty() && model.chat) notices.push_back(plain_text_notice_);
  if (without_system_ > 0) {
    notices.push_back(format_message("--system has no effect on {} of plain text",
                                     counted(without_system_, "row")));
  }
  if (without_marker_ > 0) {
    notices.push_back(format_message("--response-template has no effect on {} without plain text",
                                     counted(without_marker_, "row")));
  }
  if (has_escaped_line_break_) {
    notices.emplace_back(
        "a template has a backslash and an n, which stay those two characters; a shell writes a "
        "line break as $'\\n'");
  }
  if (!unused_.empty())
    notices.push_back(fmt::format("these columns are not used: {}", fmt::join(unused_, ", ")));
}

void DataScan::note(const ParsedRow& row, const DataOptions& options) {
  // The list is capped, since rows that are keyed by their own ids would fill the screen.
  constexpr size_t kMaxUnused = 40;
  ++schemas_[row.schema];
  const bool is_sft = options.kind == RowKind::answers;
  trains_on_chosen_ = trains_on_chosen_ || (is_sft && is_preference(row.schema));
  has_escaped_line_break_ = has_escaped_line_break_ ||
                            has_escaped_line_break(options.prompt_template) ||
                            has_escaped_line_break(options.completion_template);
  if (!options.response_template.empty() && !row.is_text) ++without_marker_;
  if (options.kind == RowKind::classes && !options.ignores_labels)
    classes.add(row.label.get<std::string>(), row.label_name);
  for (const std::string& column : row.unused)
    unused_.insert(unused_.size() < kMaxUnused || unused_.contains(column) ? column : "~others");
  if (const auto* chat = std::get_if<ChatSample>(&row.sample)) {
    has_chats = true;
    needs.add(*chat);
    if (row.rejected) needs.add(std::get<ChatSample>(*row.rejected));
    return;
  }
  if (!options.system.empty()) ++without_system_;
  if (row.is_plain_by_default && plain_text_notice_.empty())
    plain_text_notice_ = plain_text_notice(row);
}

}  // namespace kbit::train
