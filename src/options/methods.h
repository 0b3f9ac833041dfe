#pragma once

#include <string_view>

#include "kbit/train.h"
#include "options/option.h"

namespace kbit::options {

/// Throws a UsageError that lists the options that differ from their defaults although
/// `Traits::methods` does not name `method`.
void require_options_of(std::string_view method, TrainOptions options);
/// Throws a UsageError if `loss_type` names a loss other than the plain cross-entropy.
void require_sft_loss(const MethodOptions& options);
/// Throws a UsageError unless the method's adapters can have this task type of PEFT.
void check_task_type(const Given& given, const MethodOptions& options);
/// Checks an option that asks for the highest reward or the lowest loss to mark the best step. The
/// method decides that, so this warns or throws a UsageError if the two disagree.
void check_best_metric(const Given& given, bool means_reward, const MethodOptions& options);

}  // namespace kbit::options
