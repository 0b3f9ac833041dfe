// Converts TrainOptions to the options of the trainer's parts, and to a checkpoint's settings.
#pragma once

#include "train/checkpoint/run_state.h"
#include "train/optim/lr_schedule.h"
#include "train/plan.h"

namespace kbit {

LoraSettings lora_settings(const TrainOptions& options);
train::LrScheduleOptions schedule_options(const TrainOptions& options, double learning_rate);

/// Returns `options` with their method's defaults, and with the meaning that they had in the
/// CompatVersion of a resumed run.
TrainOptions options_in_force(const OpenedModel& opened, const TrainOptions& given,
                              const train::RunState& state);

/// Everything that decides the updates, except the length of the run. The model and the data are
/// there by their content, so they may move.
train::Settings settings_in_force(const OpenedModel& opened, const ResourcePlan& plan,
                                  const TrainOptions& options, const train::Method& method,
                                  const train::OptimizerConfig& optimizer_config,
                                  const train::TrainingData& data);

}  // namespace kbit
