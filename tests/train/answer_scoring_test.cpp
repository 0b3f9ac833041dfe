#include "train/eval/answer_scoring.h"

#include "support/support.h"
#include "text/output/output_syntax.h"

namespace kbit::train {
namespace {

TEST(AnswerScoring, FindsCallsInTheModelsSyntax) {
  const std::string_view reference = R"(<function_calls>f(a="x", n=1.0)</function_calls>)";
  AnswerScore score;
  for (const char* answer : {"Well. <function_calls>f(n=1.00, a='x')</function_calls>",
                             "<function_calls>g()</function_calls>", "<function_calls>f(a="}) {
    score_answer(answer, reference, text::find_tool_syntax("olmo3"), score);
  }
  EXPECT_EQ(score.calls_expected, 3);
  EXPECT_EQ(score.calls_made, 2);
  EXPECT_EQ(score.calls_right, 1);
}

}  // namespace
}  // namespace kbit::train
