// The options of training, in groups that other commands take too. Most are under TRL's names.
#pragma once

#include "cli/parser.h"
#include "kbit/calibration.h"
#include "kbit/train.h"

namespace kbit::cli {

Options row_options(RowOptions& options);
/// Returns those that mean nothing without `--calibration-data`.
Options add_calibration_options(Parser& parser, CalibrationOptions& o);
/// After parsing, without `--calibration-data`: notes those, and the loading options like them.
void note_uncalibrated(const Parser& parser, const Options& for_calibration);
Options held_out_options(TrainOptions& options);
Options adapter_options(TrainOptions& options);
/// `is_sequential` is set if Trainer's sampler is asked to keep the order.
Options batch_options(TrainOptions& options, bool& is_sequential);
Options optimizer_options(TrainOptions& options);
Options schedule_options(TrainOptions& options);
Options training_memory_options(TrainOptions& options);
Options record_options(TrainOptions& options);
/// The keys of TRL that change nothing here, or that are refused unless they ask for what kbit
/// does.
Options other_trl_options();

}  // namespace kbit::cli
