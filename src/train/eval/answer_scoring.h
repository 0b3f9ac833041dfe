// Compares generated answers with the reference answers in the data.
#pragma once

#include <string_view>

#include "kbit/train.h"
#include "text/output/tool_syntax.h"

namespace kbit::train {

/// Adds `answer` to the counts in `score`. A tool call is one in `syntax`, which may be null, or
/// else any JSON object in the text that has a `name`, and `arguments` or `parameters`.
void score_answer(std::string_view answer, std::string_view reference,
                  const text::ToolSyntax* syntax, AnswerScore& score);

}  // namespace kbit::train
