// Writes a run's log as TensorBoard events, with the tags that transformers' Trainer uses.
#pragma once

#include <string>
#include <vector>

#include "base/files.h"
#include "kbit/train.h"

namespace kbit::train {

inline constexpr const char* kEventFolder = "runs";

bool writes_events(const TrackingOptions& options);

class EventFile {
 public:
  /// Starts a file in the output folder's `runs`.
  explicit EventFile(const fs::path& output_folder);
  /// Returns the event files that kbit has written in the output folder.
  static std::vector<fs::path> all_in(const fs::path& output_folder);

  void add(const LogEntry& entry) const;

 private:
  void write_event(const std::string& fields) const;

  std::string path_;
  Descriptor file_;
};

}  // namespace kbit::train
