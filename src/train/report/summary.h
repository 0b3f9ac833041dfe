// The summary that opens a run or a dry run.
#pragma once

#include <string_view>

#include "train/plan.h"

namespace kbit {

/// Logs the plan, and warns of settings that would waste the run.
void log_plan(const OpenedModel& opened, const TrainOptions& options, const ResourcePlan& resources,
              const train::ModelText& text, const train::TrainingPlan& plan,
              std::string_view method);

}  // namespace kbit
