#include <csignal>
#include <functional>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "base/os/shell.h"
#include "kbit/runtime.h"
#include "support/support.h"
#include "train/rewards/reward_set.h"

namespace kbit::train {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

RewardSet rewards_named(std::vector<std::string> names, double timeout = 600) {
  RewardOptions options;
  options.reward_funcs = std::move(names);
  options.reward_timeout = timeout;
  return RewardSet::for_training(options);
}

RewardBatch batch_of_completions(size_t count, const std::string& completion = "text",
                                 const std::string& columns = "{}") {
  return {std::vector<RewardInput>(count, {R"("Why?")", columns, completion, {5, 6, 7}})};
}

std::optional<double> reward_for(const std::string& name, const std::string& completion,
                                 const std::string& answer = "null") {
  const RewardBatch batch = batch_of_completions(1, completion, R"({"answer":)" + answer + "}");
  return rewards_named({name}).score(batch).totals[0];
}

std::string shell_reward(const std::string& script) {
  return "exec:sh -c " + shell_quoted(script);
}

TEST(Rewards, CompareTheLastNumberByValue) {
  EXPECT_EQ(reward_for("last_number", "3 of them cost $1,200.50.", R"("so #### 1200.5")"), 1);
  EXPECT_EQ(reward_for("last_number", "Bob is 71, Ann 34", "71"), 0);
  EXPECT_EQ(reward_for("last_number", "pages 10-5", "5"), 1);
  EXPECT_EQ(reward_for("last_number", "it is -5", "5"), 0);
  EXPECT_EQ(reward_for("last_number", "−5", "-5.0"), 1);
  EXPECT_EQ(reward_for("last_number", "1,2,3", "3"), 1);
  EXPECT_EQ(reward_for("last_number", "about .00001", "1e-05"), 1);
  EXPECT_EQ(reward_for("last_number", "123456789012345678901", "123456789012345678902"), 0);
  EXPECT_EQ(reward_for("last_number", "<think>7</think>none \xE2", "7"), 0);
  EXPECT_EQ(reward_for("last_number", "7", R"("seven")"), std::nullopt);
}

TEST(Rewards, CompareTheFinalAnswerWithAnyReference) {
  EXPECT_EQ(reward_for("exact_match", "<think>No.</think>\nYes ", R"(["yes", "Yes"])"), 1);
  EXPECT_EQ(reward_for("exact_match", "1.1", "1.10"), 0);
  EXPECT_EQ(reward_for("exact_match", ""), std::nullopt);
  EXPECT_EQ(reward_for("json_match", R"({"b": [1.0], "a": 2})", R"({"a": 2, "b": [1]})"), 1);
  EXPECT_EQ(reward_for("json_match", "[2, 1]", R"("[1, 2]")"), 0);
  EXPECT_EQ(reward_for("json_match", "[1", "[1]"), 0);
}

TEST(Rewards, CountTheStopTokenInTheLength) {
  RewardBatch batch = batch_of_completions(2);
  batch.inputs[1].is_truncated = true;
  EXPECT_THAT(rewards_named({"max_length:3"}).score(batch).totals, ElementsAre(1, 0));
  EXPECT_EQ(reward_for("max_length:2", ""), 0);
}

TEST(Rewards, AreWeightedAndNamedWithoutTheirArguments) {
  RewardOptions options;
  options.reward_funcs = {"regex:secret", "regex:t$", "exact_match"};
  options.reward_weights = {1, -0.5, 4};
  const RewardSet set = RewardSet::for_training(options);
  EXPECT_THAT(set.names(), ElementsAre("regex", "regex_2", "exact_match"));
  EXPECT_THAT(set.score(batch_of_completions(1)).totals, ElementsAre(-0.5));
  EXPECT_THAT(set.fingerprint(), testing::Not(HasSubstr("secret")));
  options.reward_funcs[0] = "regex:other";
  EXPECT_NE(set.fingerprint(), RewardSet::for_training(options).fingerprint());
  options.reward_weights.pop_back();
  EXPECT_THAT(test::error_of([&] { RewardSet::for_training(options); }), HasSubstr("2 weights"));
}

TEST(Rewards, AreRefusedByName) {
  for (const auto& [name, cause] : std::vector<std::pair<std::string, std::string>>{
           {"accuracy_reward", "math_verify"},
           {"trl.rewards.get_soft_overlong_punishment", "max_length:N"},
           {"my.module.reward", "exec:COMMAND"},
           {"last_numbr", "did you mean last_number"},
           {"regex", "regex:PATTERN"},
           {"regex:(", "malformed"},
           {"f1:3", "no argument"},
           {"max_length:-1", "1 or more"},
           {"json_schema:missing.json", "No such file"},
           {"exec:no-such-program", "no executable program"},
           {"exec:cat | cat", "no shell"},
           {"exec:cat $(true)", "no shell"}}) {
    const std::vector<std::string> names{name};
    EXPECT_THAT(test::error_of([&] { rewards_named(names); }),
                testing::AllOf(HasSubstr("'" + name + "'"), HasSubstr(cause)));
  }
  const std::vector<std::string> columns{"level"};
  EXPECT_THAT(test::error_of([&] { rewards_named({"f1"}).require_columns(columns); }),
              HasSubstr("'f1' needs the column answer or solution"));
}

TEST(Rewards, OfTheCallerAreNamedInTheirFailures) {
  const auto failure_of = [](const std::function<RewardOutput(const RewardBatch&)>& score) {
    const RewardSet set = RewardSet::for_training({}, {{"own", score}});
    return test::error_of([&] { set.score(batch_of_completions(1)); });
  };
  EXPECT_THAT(failure_of([](auto&) -> RewardOutput { throw std::out_of_range("too far"); }),
              HasSubstr("'own' failed: too far"));
  EXPECT_THAT(failure_of([](auto&) { return RewardOutput{}; }),
              HasSubstr("0 rewards for 1 completion"));
  EXPECT_THAT(
      failure_of([](auto&) { return RewardOutput{{std::numeric_limits<double>::infinity()}}; }),
      HasSubstr("it gave inf"));
}

TEST(ChildReward, ReadsEachCompletionAsOneLineOfJson) {
  const test::TempFolder folder;
  const std::string copy = (folder / "a copy").string();
  const RewardSet set = rewards_named(
      {shell_reward(R"(read -r line; printf %s "$line" > "$0"; echo True)") + " '" + copy + "'"});
  EXPECT_THAT(set.score(batch_of_completions(1, "$(x)\n'", R"({"n":1.10})")).totals,
              ElementsAre(1));
  EXPECT_EQ(read_file(copy),
            R"({"n":1.10,"prompt":"Why?","completion":"$(x)\n'","completion_ids":[5,6,7]})");
}

TEST(ChildReward, ServesBatchesThatOverflowBothPipes) {
  const RewardSet set = rewards_named({"exec:sed -u 's/.*/0.5" + std::string(1000, ' ') + "/'"});
  for (int i = 0; i < 2; ++i) {
    EXPECT_THAT(set.score(batch_of_completions(300, std::string(500, 'x'))).totals,
                testing::Each(0.5));
  }
  set.finish();
}

TEST(ChildReward, FailuresAreNamed) {
  const auto failure_of = [](const std::string& script, double timeout = 600) {
    return test::error_of([&] {
      const RewardSet set = rewards_named({shell_reward(script)}, timeout);
      set.score(batch_of_completions(2, std::string(100'000, 'x')));
      set.finish();
    });
  };
  EXPECT_THAT(failure_of("echo 1; exit 3"), HasSubstr("status 3 after 1 of 2 rewards"));
  EXPECT_THAT(failure_of("echo loading"), HasSubstr("it wrote 'loading'"));
  EXPECT_THAT(failure_of("echo null; echo NaN"), HasSubstr("nan for completion 2 of 2"));
  EXPECT_THAT(failure_of("echo 1; echo 1; cat > /dev/null; echo 1"), HasSubstr("more lines"));
  EXPECT_THAT(failure_of("cat > /dev/null", 0.05), HasSubstr("0 of 2 rewards in 0.05 seconds"));
}

TEST(ChildReward, EndsWithTheSetEvenIfItHangs) {
  pid_t child = 0;
  {
    const RewardSet set = rewards_named({shell_reward("echo $$; exec sleep 60")});
    child = static_cast<pid_t>(set.score(batch_of_completions(1)).totals[0].value());
    EXPECT_EQ(kill(child, 0), 0);
    const InterruptWatch watch([] { return true; });
    EXPECT_THROW(set.score(batch_of_completions(1)), Interrupted);
  }
  EXPECT_NE(kill(child, 0), 0);
}

}  // namespace
}  // namespace kbit::train
