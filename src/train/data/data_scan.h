// The first pass over the rows. Their content decides the chat format, the classes and the split,
// which must be known before any row is labelled.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/thread_pool.h"
#include "train/data/class_labels.h"
#include "train/data/fallback_template.h"
#include "train/data/parsed_row.h"
#include "train/data/readers/data_files.h"
#include "train/data/row_selection.h"

namespace kbit::train {

/// If `options` name columns, turns on schema detection for the files that lack those columns.
void mark_files_for_detection(DataFiles& files, const DataOptions& options);
/// Whether the first rows of `file` are prompts, none of which has an answer that SFT could read.
bool has_only_prompts(const DataFile& file, const DataOptions& options);
/// Whether any of the first rows of `file` is a preference pair.
bool has_pairs(const DataFile& file, const DataOptions& options);

class DataScan {
 public:
  /// Scans `files`, which `name` identifies in messages. Throws an Error if too many rows are bad.
  ScannedRows add(std::span<const DataFile> files, const std::string& name,
                  const DataOptions& options, ThreadPool& pool, std::vector<std::string>& notices);
  void report(const ModelText& model, std::vector<std::string>& notices) const;

  bool has_chats = false;
  ChatNeeds needs;
  ClassLabels classes;

 private:
  void note(const ParsedRow& row, const DataOptions& options);

  std::map<std::string, std::int64_t> schemas_;
  std::set<std::string> unused_;
  bool trains_on_chosen_ = false;
  /// The notice for prompts that are plain text only by default, or empty.
  std::string plain_text_notice_;
  /// The rows on which `--system` or `--response-template` had no effect.
  std::int64_t without_system_ = 0;
  std::int64_t without_marker_ = 0;
  bool has_escaped_line_break_ = false;
};

}  // namespace kbit::train
