// A JSON Lines file that grows row by row, and that a later run can continue.
//
// Beside FILE lies FILE.resume, with the run's settings and seed. The file itself records the
// progress, as its number of whole lines, so the two cannot disagree after a kill.
#pragma once

#include <cstdint>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "formats/output.h"

namespace kbit::train {

class ResumableOutput {
 public:
  /// Locks the file. Throws if it is an input, or exists and is no earlier run's.
  ResumableOutput(const fs::path& path, bool overwrite, const Inputs& inputs);

  /// Starts a run, or throws unless the earlier one had the same `settings`, which is an object.
  /// Returns the seed to use: the earlier run's, or else `seed`.
  std::uint64_t begin(const Json& settings, std::uint64_t seed);
  /// Returns the earlier run's next whole line, or nothing once there is none. Throws unless it
  /// begins with `start`. A half-written last line is removed.
  std::optional<std::string> earlier_line(std::string_view start);
  void append(std::string_view lines);
  /// Flushes the file to the disk. Throws if it has lines beyond those of this run.
  void finish();

 private:
  Error foreign_line() const;

  fs::path path_;
  fs::path record_path_;
  bool resumes_;
  OutputFile lock_;
  Descriptor file_;
  /// Open until the earlier run's lines are used up.
  std::ifstream earlier_;
  std::int64_t earlier_lines_ = 0;
  std::uint64_t earlier_bytes_ = 0;
};

}  // namespace kbit::train
