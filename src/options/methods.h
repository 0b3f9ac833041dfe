#pragma once

#include <string_view>

#include "kbit/train.h"

namespace kbit::options {

/// Throws a UsageError that lists the options that differ from their defaults although
/// `Traits::methods` does not name `method`.
void require_options_of(std::string_view method, TrainOptions options);
/// Throws a UsageError if `loss_type` names a loss other than the plain cross-entropy.
void require_sft_loss(const MethodOptions& options);

}  // namespace kbit::options
