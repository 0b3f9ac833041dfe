// The first pass over the rows. Their content decides the chat format and the split, which must be
// known before any row is labelled.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/thread_pool.h"
#include "train/data/fallback_template.h"
#include "train/data/readers/data_files.h"
#include "train/data/schemas.h"

namespace kbit::train {

/// If `options` name columns, turns on schema detection for the files that lack those columns.
void mark_files_for_detection(DataFiles& files, const DataOptions& options);

class DataScan {
 public:
  /// Scans `files`, which `name` identifies in messages. Throws an Error if too many rows are bad.
  RowKeys add(std::span<const DataFile> files, const std::string& name, const DataOptions& options,
              ThreadPool& pool, std::vector<std::string>& notices);
  void report(const ModelText& model, std::vector<std::string>& notices) const;

  bool has_chats = false;
  ChatNeeds needs;

 private:
  void note(const ParsedRow& row);

  std::map<std::string, std::int64_t> schemas_;
  std::set<std::string> unused_;
  std::string raw_answer_column_;
};

}  // namespace kbit::train
