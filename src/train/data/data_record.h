// What an adapter's folder keeps of its data: how it was read and split, but no row and no path.
#pragma once

#include "base/files.h"
#include "kbit/train.h"
#include "train/compat_version.h"
#include "train/data/split.h"

namespace kbit::train {

inline constexpr const char* kDataRecordFile = "kbit_data.json";
/// Adapters from before that record have the held-out rows themselves.
inline constexpr const char* kOldHeldOutFile = "held_out.jsonl";

struct DataRecord {
  static DataRecord read(const fs::path& file);
  void write(const fs::path& folder) const;

  /// `given`, with the run's value for each option that it leaves at its default.
  RowFormat as_defaults_for(RowFormat given) const;

  CompatVersion compat = kCurrentCompatVersion;
  RowFormat format;
  bool allow_special_tokens = false;
  Split split;
};

}  // namespace kbit::train
