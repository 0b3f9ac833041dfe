#pragma once

#include <string_view>

#include "kbit/train.h"

namespace kbit::options {

/// Throws a UsageError that lists the options that differ from their defaults although
/// `Traits::methods` does not name `method`.
void require_options_of(std::string_view method, TrainOptions options);

}  // namespace kbit::options
