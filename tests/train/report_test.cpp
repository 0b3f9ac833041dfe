#include <cmath>

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "support/temp_folder.h"
#include "train/checkpoint/run_state.h"
#include "train/report/log_entry.h"
#include "train/report/model_card.h"
#include "train/report/plot.h"
#include "train/report/progress_bar.h"

namespace kbit::train {
namespace {

TEST(LoggedMetrics, MeansLeaveOutTheStepsThatLackAValue) {
  RunState state;
  state.add_unlogged({.step = 1, .loss = 1, .metrics = {{"a", 1}, {"b", std::nan("")}}});
  state.add_unlogged({.step = 2, .loss = 2, .metrics = {{"b", 6}, {"num_tokens", 10}}});
  state.add_unlogged(
      {.step = 3, .loss = 6, .metrics = {{"a", 2}, {"num_tokens", 30}, {"step", 9}}});
  const LogEntry entry = state.take_unlogged();
  EXPECT_EQ(entry.loss, 3);
  EXPECT_EQ(entry.metrics, Metrics({{"a", 1.5}, {"b", 6}, {"num_tokens", 30}}));
  state.add_unlogged({.step = 4, .metrics = {{"a", 7}}});
  EXPECT_EQ(state.take_unlogged().metrics, Metrics({{"a", 7}}));
}

TEST(LoggedMetrics, ACheckpointKeepsTheSumsAndTheLog) {
  RunState state{.max_steps = 9, .step = 2, .updates = 2, .tracker_runs = {{"wandb", "abc"}}};
  state.history.push_back({.eval_loss = 0.5, .metrics = {{"rewards/margins", 2}}});
  state.add_unlogged({.step = 1, .metrics = {{"a", 1}}});
  state.add_unlogged({.step = 2, .metrics = {{"a", 2}, {"b", 5}}});
  const test::TempFolder folder;
  state.write(folder.path());
  RunState read = RunState::read(folder.path());
  EXPECT_EQ(read.take_unlogged().metrics, Metrics({{"a", 1.5}, {"b", 5}}));
  EXPECT_EQ(read.tracker_runs, state.tracker_runs);
  EXPECT_EQ(entry_as_json(read.history.at(0)).dump(),
            R"({"step":0,"epoch":0.0,"eval_loss":0.5,"eval_rewards/margins":2.0})");
}

TEST(LeadMetrics, ThePlotAndTheCardFollowTheMethod) {
  RunState state{.max_steps = 2, .step = 2};
  for (const std::int64_t step : {1, 2}) {
    const double reward = step == 1 ? 0.75 : 0.25;
    state.history.push_back({.step = step, .metrics = {{"reward", 0.5}}});
    state.history.push_back({.step = step, .eval_loss = reward, .metrics = {{"reward", reward}}});
  }
  const MethodReport& method = method_of_log(state.history);
  EXPECT_EQ(method.name, "grpo");
  EXPECT_EQ(best_evaluation(state.history, method.best)->step, 1);

  const RunCurves run{.max_steps = 2, .history = state.history};
  const std::string plot = plot_svg(method, {&run, 1});
  EXPECT_LT(plot.find(">reward<"), plot.find(">learning rate<"));
  EXPECT_EQ(plot.find("loss"), std::string::npos);
  EXPECT_EQ(plot.find("nan"), std::string::npos);

  const std::string card = model_card({.method = "grpo", .base_model = "a/b", .step = 2}, state);
  for (const char* part : {"tags: [lora, grpo, kbit]", "[GRPO](https://arxiv.org/abs/2402.03300)",
                           "| | Step | Reward |\n", "| Held out | 1 | 0.7500 |\n"})
    EXPECT_NE(card.find(part), std::string::npos) << part;
}

TEST(ProgressBar, FitsEveryWidth) {
  const Curve trend{{1, 8}, {2, 1}, {3, 4}};
  EXPECT_EQ(sparkline(trend, 10), "█▁▄");
  const ProgressBar bar{
      3, 1000, trend, {"loss 0.1234", "token accuracy 10.0%"}, "512 tokens/s", "5 s left"};
  for (size_t columns = 1; columns < 200; ++columns)
    EXPECT_LT(display_width(bar.render({.columns = columns})), columns) << columns;
}

}  // namespace
}  // namespace kbit::train
