// `kbit_data.json` records how an adapter's data was read and split. It holds no row and no path.
#pragma once

#include <span>
#include <string>
#include <vector>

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

  /// Throws an Error if `given` lacks one of `private_options`.
  void require_private_options(const RowOptions& given) const;

  CompatVersion compat = kCurrentCompatVersion;
  RowFormat format;
  bool allow_special_tokens = false;
  Split split;
  /// The options that the run was given, but whose values may be private and are not recorded.
  std::vector<std::string> private_options;
  /// Whether the run was one of DPO or KTO.
  bool has_preferences = false;
};

/// Returns the names of the options in use that hold a user's text or paths.
std::vector<std::string> private_options_of(const RowFormat& format,
                                            std::span<const DatasetSource> datasets);

}  // namespace kbit::train
