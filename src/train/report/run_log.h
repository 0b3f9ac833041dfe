// The messages that a run logs before and after training.
#pragma once

#include <span>
#include <string>

#include "train/plan.h"

namespace kbit {

/// Logs the plan, and warns of settings that would waste the run.
void log_plan(const OpenedModel& opened, const TrainOptions& options, const ResourcePlan& resources,
              const train::ModelText& text, const train::TrainingPlan& plan,
              const train::Settings& settings);
/// Shows each text on a line of its own.
void log_samples(std::string_view label, std::span<const std::string> texts);
/// Warns if the adapter is worse than at its start, or than a checkpoint.
void warn_about_result(const TrainResult& result, const train::RunState& state);

}  // namespace kbit
