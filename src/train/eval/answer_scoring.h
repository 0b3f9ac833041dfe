// Whether a generated answer is the one in the data.
#pragma once

#include <cstdint>
#include <string_view>

#include "kbit/train.h"

namespace kbit::train {

/// Counts `answer` into `score`. A tool call is a JSON object with a `name` and `arguments` or
/// `parameters`, whatever surrounds it.
void score_answer(std::string_view answer, std::string_view reference, AnswerScore& score);

}  // namespace kbit::train
