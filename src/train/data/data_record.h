// `kbit_data.json` records how an adapter's data was read and split. It holds no row and no path.
#pragma once

#include "base/files.h"
#include "kbit/train.h"
#include "train/compat_version.h"
#include "train/data/split.h"

namespace kbit::train {

inline constexpr const char* kDataRecordFile = "kbit_data.json";
/// Adapters that predate the data record store the held-out rows themselves in this file.
inline constexpr const char* kOldHeldOutFile = "held_out.jsonl";

struct DataRecord {
  static DataRecord read(const fs::path& file);
  void write(const fs::path& folder) const;

  /// Returns `given`, with the run's value in each option that is at its default.
  RowFormat as_defaults_for(RowFormat given) const;

  CompatVersion compat = kCurrentCompatVersion;
  RowFormat format;
  bool allow_special_tokens = false;
  Split split;
};

}  // namespace kbit::train
