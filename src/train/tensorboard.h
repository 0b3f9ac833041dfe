// A run's log as TensorBoard's events, under the tags that Trainer uses.
#pragma once

#include <string>

#include "base/files.h"
#include "kbit/train.h"

namespace kbit::train {

inline constexpr const char* kEventFolder = "runs";

class EventFile {
 public:
  /// Starts a file in the output folder's `runs`, in place of those that kbit wrote there before.
  explicit EventFile(const fs::path& output_folder);
  static void remove_all(const fs::path& output_folder);

  void add(const LogEntry& entry) const;

 private:
  void write_event(const std::string& fields) const;

  std::string path_;
  Descriptor file_;
};

}  // namespace kbit::train
