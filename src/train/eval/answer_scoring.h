// Compares generated answers with the reference answers in the data.
#pragma once

#include <string_view>

#include "kbit/train.h"

namespace kbit::train {

/// Adds `answer` to the counts in `score`. A tool call is any JSON object in the text that has a
/// `name`, and `arguments` or `parameters`.
void score_answer(std::string_view answer, std::string_view reference, AnswerScore& score);

}  // namespace kbit::train
