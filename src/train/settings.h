// From the public options of training to those of its parts, and to the record of a run.
#pragma once

#include "train/checkpoint/run_state.h"
#include "train/optim/lr_schedule.h"
#include "train/plan.h"

namespace kbit {

LoraSettings lora_settings(const TrainOptions& options);
train::LrScheduleOptions schedule_options(const TrainOptions& options, double learning_rate);

/// `options` as the run of `state` understood them when it began.
TrainOptions as_first_understood(TrainOptions options, const train::RunState& state);

/// Everything that decides the updates, except the length of the run. The model and the data are
/// there by their content, so they may move.
train::Settings settings_in_force(const OpenedModel& opened, const ResourcePlan& plan,
                                  const TrainOptions& options,
                                  const train::OptimizerConfig& optimizer_config,
                                  const train::TrainingData& data);

}  // namespace kbit
