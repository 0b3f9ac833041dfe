#include "train/rewards/child_reward.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <optional>
#include <sstream>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>
#include <unistd.h>
#include <wordexp.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/files.h"
#include "base/json_numbers.h"
#include "base/os/line_process.h"
#include "base/os/machine.h"
#include "base/strings.h"
#include "train/data/messages.h"
#include "train/rewards/text_match.h"

namespace kbit::train {
namespace {

std::vector<std::string> command_words(const std::string& command) {
  wordexp_t expansion{};
  const int status = wordexp(command.c_str(), &expansion, WRDE_NOCMD | WRDE_UNDEF);
  if (status == WRDE_BADVAL)
    throw error("the command uses a variable that is not set").cure("set it, or quote the $");
  if (status == WRDE_SYNTAX)
    throw error("the command has unbalanced quotes or brackets").cure("correct it");
  if (status != 0) {
    throw error("the command has an unquoted operator such as |, ; or $(, but no shell runs it")
        .cure("quote that part, or put the command into a script");
  }
  std::vector<std::string> words(expansion.we_wordv, expansion.we_wordv + expansion.we_wordc);
  wordfree(&expansion);
  if (words.empty()) throw error("the command is empty").cure("write exec:COMMAND");
  return words;
}

bool is_executable_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

std::string program_path(const std::string& name) {
  if (name.find('/') == std::string::npos) {
    std::istringstream folders(environment("PATH").value_or("/usr/bin:/bin"));
    for (std::string folder; std::getline(folders, folder, ':');) {
      if (is_executable_file(fs::path(folder) / name)) return fs::absolute(fs::path(folder) / name);
    }
  } else if (is_executable_file(name)) {
    return fs::absolute(name);
  }
  throw error("there is no executable program {}", name)
      .cure("give its path, or start with an interpreter, as in 'exec:python3 reward.py'");
}

std::string request_line(const RewardInput& input) {
  Json line = parse_json_as_spelled(input.columns_json, "a row's columns");
  line["prompt"] = parse_json_as_spelled(input.prompt_json, "a prompt");
  line["completion"] = input.completion;
  line["completion_ids"] = input.completion_ids;
  return dump_json(line);
}

/// The set refuses values that are not finite.
std::optional<double> reward_in_line(std::string_view line) {
  // This also reads Python's own spellings, which a plain print gives.
  const std::string word = ascii_lower(trim(line));
  if (word == "null" || word == "none") return {};
  if (word == "true" || word == "false") return word == "true" ? 1 : 0;
  if (const std::optional<double> number = to_number<double>(word)) return number;
  throw error("it wrote '{}', which is not a number, true, false or null",
              shortened(as_valid_utf8(line)))
      .cure("write one value for each line of input, and anything else to standard error");
}

class ChildReward {
 public:
  ChildReward(const std::string& command, double timeout)
      : words_(command_words(command)),
        timeout_(timeout > 0 ? timeout : std::numeric_limits<double>::infinity()) {
    words_.front() = program_path(words_.front());
  }

  RewardOutput score(const RewardBatch& batch) {
    if (process_) {
      require_silence(0);
    } else {
      // Python would otherwise hold its output back until a buffer is full.
      process_.emplace(words_, "if it is a script, begin it with a #! line",
                       std::vector<std::string>{"PYTHONUNBUFFERED=1"});
    }
    for (const RewardInput& input : batch.inputs) process_->send(request_line(input));
    RewardOutput output;
    for (const Stopwatch clock; output.rewards.size() < batch.inputs.size();) {
      const std::optional<std::string> line = process_->receive(timeout_ - clock.seconds());
      if (!line) throw missing_line_error(output.rewards.size(), batch.inputs.size());
      output.rewards.push_back(reward_in_line(*line));
    }
    require_silence(0);
    return output;
  }

  void finish() {
    constexpr double kExitSeconds = 2;
    if (!process_) return;
    process_->close_input();
    require_silence(kExitSeconds);
    process_.reset();
  }

 private:
  /// A surplus line would shift all later rewards to the wrong completions.
  void require_silence(double seconds) {
    if (!process_->receive(seconds)) return;
    throw error("it wrote more lines than it was sent")
        .cure("write one value for each line of input, and anything else to standard error");
  }

  Error missing_line_error(size_t answered, size_t sent) const {
    if (const std::optional<int> status = process_->exit_status()) {
      return error("it exited with status {} after {} of {} rewards", *status, answered, sent)
          .cure("make it answer each line until its input ends");
    }
    return error("it gave only {} of {} rewards in {:g} seconds", answered, sent, timeout_)
        .cure(
            "make it answer each line as it comes and flush its output, or raise --reward-timeout");
  }

  std::vector<std::string> words_;
  double timeout_;
  std::optional<LineProcess> process_;
};

}  // namespace

RewardSet::Member child_reward(const std::string& command, double timeout) {
  const auto child = std::make_shared<ChildReward>(command, timeout);
  RewardSet::Member member;
  member.score = [child](const RewardBatch& batch) { return child->score(batch); };
  member.finish = [child] { child->finish(); };
  return member;
}

}  // namespace kbit::train
