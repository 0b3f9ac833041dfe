// Saves a run's held-out rows, and recovers them for a later evaluation.
#pragma once

#include "train/plan.h"

namespace kbit {

/// Throws an Error if `--save-held-out` would replace an input, or any file without `--overwrite`.
void check_held_out_file(const OpenedModel& opened, const TrainOptions& options,
                         const train::TrainingData& data);
/// Writes the file of `--save-held-out`, if one was given.
void save_held_out_rows(const OpenedModel& opened, const TrainOptions& options,
                        const train::TrainingData& data);

/// Makes `sources` read only the rows that the adapter's run held out, as that run read them. Call
/// it before `read_model_text`.
void narrow_to_held_out(OpenedModel& opened, const RowOptions& given, train::DataOptions& sources);

}  // namespace kbit
