// What the commands that open a model have in common.
#pragma once

#include <string>

#include "cli/parser.h"
#include "kbit/model.h"

namespace kbit::cli {

/// Loads a model, and logs one line about it.
Model load_model(const std::string& name, const LoadOptions& load);
void log_loaded(const ModelInfo& info);

/// Some work, such as quantizing, cannot be divided among ranks. If a launcher started as many
/// processes as `-tp` asks for, this returns true, with a warning, in all but the first. Any other
/// process is an independent task.
bool leaves_work_to_first_rank(const Parser& parser);

/// Notes the loading options that have no effect on a conversion without calibration.
void note_uncalibrated(const Parser& parser);

/// Notes that the options of speculative decoding have no effect `when`, and drops the draft model.
void ignore_speculation(const Parser& parser, LoadOptions& load, const char* when);

}  // namespace kbit::cli
