// Checks the data options, and combines the run's options with those of an entry of `datasets`.
#pragma once

#include <string>

#include "train/data/dataset.h"

namespace kbit::train {

/// Throws an Error if options are out of range or contradict each other. It opens no file.
void check_data_options(const DataOptions& options);

/// Returns the options of a path that has none of its own.
DatasetSource usual_source(const DataOptions& options);
/// Returns `entry` with the options of `usual` where it has none.
DatasetSource with_defaults(DatasetSource entry, const DatasetSource& usual);
/// Whether `options` have a field, a template or a marker.
bool selects_columns(const ColumnOptions& options);
/// Returns `split` without a slice such as "[:20%]".
std::string split_name(const std::string& split);

}  // namespace kbit::train
