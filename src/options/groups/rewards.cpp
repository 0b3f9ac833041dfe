// The options of reward functions and metrics.
#include "base/os/shell.h"
#include "options/groups.h"
#include "options/values.h"

namespace kbit::options {
namespace {

/// Config files are shared and downloaded, so only the user's own words may start a program.
Value reward_names(std::vector<std::string>& target, std::string_view option) {
  Value value = texts("NAME", target, Type::rewards);
  value.store = [store = value.store, option](const Given& given) {
    if (given.source == Source::config_file && given.text.starts_with("exec:")) {
      throw UsageError(
          given.name + " runs a command, which a config file may not do",
          fmt::format("if you trust it, give the list on the command line, which overrides the "
                      "file's: --{} {} ...",
                      option, shell_quoted(given.text)));
    }
    store(given);
  };
  return value;
}

}  // namespace

Group metric_group(MetricOptions& o) {
  Group group{"Metrics"};
  group.add("metric", reward_names(o.metric, "metric"),
            "Score greedy answers to the evaluated rows: exact_match, normalized_match, f1, "
            "last_number, json_match, or any other reward function");
  group.add("max-answers", integer(o.max_answers, 1), "Max answers to generate for scoring",
            {.default_text = "1000 with --metric, else 100"});
  group.add("max-tokens", integer(o.max_tokens, 1), "Max tokens in each of those answers",
            {.aliases = {"max-new-tokens"},
             .default_text = "twice the length of the data's answer; with --metric at least 256"});
  group.add("reward-timeout", number(o.reward_timeout),
            "Seconds that a command or a Python function may take to score a batch; 0 is no limit");
  return group;
}

Group reward_group(RewardOptions& o) {
  Group group{"Rewards", Resume::by_effect};
  group.add("reward-funcs", reward_names(o.reward_funcs, "reward-funcs"),
            "The rewards of GRPO and RLOO: exact_match, last_number, regex:PATTERN, "
            "json_schema:FILE, think_format, max_length:N, exec:COMMAND, any other metric, or a "
            "reward model's folder or hub id",
            {.methods = "grpo rloo"});
  group.add("reward-model-name-or-path", path("MODEL", o.reward_model_name_or_path),
            "A reward model, which comes before --reward-funcs", {.methods = "grpo rloo"});
  group.add("reward-weights", numbers(o.reward_weights), "The weight of each reward in their sum",
            {.default_text = "1 for each", .methods = "grpo rloo"});
  return group;
}

}  // namespace kbit::options
