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

// GLM-4 writes a call as a name, a line break and the arguments.
TEST(AnswerScoring, TakesNoNumberedListForACall) {
  const text::ToolSyntax* glm4 = text::find_tool_syntax("glm4");
  AnswerScore score;
  score_answer("Steps:\n1. Boil water.", "Make tea.", glm4, score);
  EXPECT_EQ(score.needless_calls, 0);
  score_answer("boil\n{\"litres\": 1}", "Make tea.", glm4, score);
  EXPECT_EQ(score.needless_calls, 1);
}

}  // namespace
}  // namespace kbit::train
