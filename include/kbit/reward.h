// Reward functions, which score generated completions. The same functions serve as the rewards of
// reinforcement learning and as the metrics of an evaluation.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kbit/tokenizer.h"

namespace kbit {

/// A generated completion, with the row that its prompt came from.
struct RewardInput {
  /// The prompt as JSON: a string, or a list of messages.
  std::string prompt_json;
  /// The row's other columns, as a JSON object. The reference answer is `answer` or `solution`.
  std::string columns_json = "{}";
  /// The generated text, without special tokens.
  std::string completion;
  /// The generated tokens, including the stop token.
  std::vector<TokenId> completion_ids;
  /// Whether the completion reached its token limit before a stop token.
  bool is_truncated = false;
};

/// All completions of one generation batch, or of one evaluation.
struct RewardBatch {
  /// In training, a prompt's completions are adjacent.
  std::vector<RewardInput> inputs;
  /// The progress of the run, as in transformers' `TrainerState`. It is 0 outside training.
  std::int64_t global_step = 0;
  std::int64_t max_steps = 0;
  double epoch = 0;
};

struct RewardOutput {
  /// A finite value for each input, or nothing where the function does not apply.
  std::vector<std::optional<double>> rewards;
  /// Further figures for the log, as TRL's `log_metric` takes them.
  std::vector<std::pair<std::string, double>> metrics;
  /// Named columns with a text for each input, as TRL's `log_extra` takes them. They are shown
  /// beside the completions, and never stored with the adapter.
  std::vector<std::pair<std::string, std::vector<std::string>>> extras;
};

struct RewardFunction {
  /// The name in `reward_funcs` or `metric`, and in the log.
  std::string name;
  /// This is called on the thread that started the run. An exception ends the run, and no time
  /// limit applies.
  std::function<RewardOutput(const RewardBatch&)> score;
  /// The columns that the data must have.
  std::vector<std::string> columns;
};

/// How generated answers are scored. Each field but `custom_functions` is the command-line option
/// of the same name.
struct MetricOptions {
  /// The names of built-in functions, such as "f1" or "regex:PATTERN", or of `custom_functions`.
  std::vector<std::string> metric;
  /// The caller's own functions. They take precedence over built-in ones of the same name.
  std::vector<RewardFunction> custom_functions;
  /// The seconds that a child process or a Python function may take for a batch. 0 is no limit.
  double reward_timeout = 600;
  /// The most answers to generate. 0 means 100 without `metric`, and otherwise 1000.
  int max_answers = 0;
  /// Max tokens in each answer. 0 means a little over twice the length of the data's answer, and
  /// with `metric` at least 256.
  int max_tokens = 0;
};

struct RewardOptions : MetricOptions {
  /// The rewards of GRPO and RLOO: named as in `metric`, or the folders or hub ids of reward
  /// models.
  std::vector<std::string> reward_funcs;
  /// Unless empty, a reward model that comes before `reward_funcs`, as in TRL's scripts.
  std::string reward_model_name_or_path;
  /// A weight for each reward. Empty means 1 for all.
  std::vector<double> reward_weights;
};

}  // namespace kbit
