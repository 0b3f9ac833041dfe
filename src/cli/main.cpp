#include <algorithm>
#include <array>
#include <cstdlib>
#include <new>
#include <span>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/strings.h"
#include "cli/commands/commands.h"
#include "cli/help.h"
#include "cli/output.h"
#include "cli/signals.h"
#include "kbit/gpu_check.h"
#include "kbit/ranks.h"

namespace kbit::cli {
namespace {

enum ExitStatus { success = 0, failed = 1, wrong_usage = 2 };

bool asks_for_help(std::span<const std::string> words) {
  return std::any_of(words.begin(), std::ranges::find(words, "--"),
                     [](const std::string& word) { return word == "--help" || word == "-h"; });
}

const Command& command_named(const std::string& name) {
  const std::string cure = "`kbit --help` lists the commands";
  std::vector<std::string> known{"--help", "--version"};
  for (const Command& command : commands()) {
    if (command.name == name) return command;
    known.emplace_back(command.name);
  }
  const auto suggestion = nearest(name, known);
  throw UsageError(fmt::format("unknown command '{}'", name),
                   suggestion ? fmt::format("did you mean {}?", *suggestion) : cure);
}

ExitStatus dispatch(std::vector<std::string> words) {
  if (words.empty()) {
    log::info("{}", trim(program_help(commands())));
    return wrong_usage;
  }
  if (words[0] == "help") {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  if (words[0] == "--help" || words[0] == "-h") {
    print(program_help(commands()));
  } else if (words[0] == "--version") {
    print(fmt::format("kbit {}\n", version()));
  } else if (words[0] == "--option-table") {
    print_json(option_table_json(commands()));
  } else if (words[0] == "--follow" && words.size() == 2) {
    LoadOptions options;
    options.tensor_parallel_size = to_number<int>(words[1]).value_or(0);
    join_ranks(options);
    throw UsageError("--follow is for the ranks that kbit starts", "use --tensor-parallel-size");
  } else if (words[0] == "--check-gpu" && words.size() == 2) {
    print(run_gpu_check(to_number<int>(words[1]).value_or(-1)) + "\n");
  } else {
    const Command& command = command_named(words[0]);
    const auto rest = std::span(words).subspan(1);
    asks_for_help(rest) ? print(command_help(command)) : command.run(rest);
  }
  return success;
}

ExitStatus report(ExitStatus status, std::string_view message) {
  log::write(LogLevel::error, message);
  return status;
}

int run_program(std::span<char*> arguments) {
  handle_signals();
  try {
    return dispatch({arguments.begin(), arguments.end()});
  } catch (const OutputClosed&) {
    return success;
  } catch (const Interrupted&) {
    log::info("interrupted");
    return interrupted_status();
  } catch (const UsageError& mistake) {
    return report(wrong_usage, mistake.what());
  } catch (const Error& failure) {
    return report(failed, failure.what());
  } catch (const std::bad_alloc&) {
    return report(failed, "out of memory; free some, or lower --max-model-len");
  } catch (const std::system_error& failure) {
    return report(failed, failure.what());
  } catch (const std::exception& bug) {
    return report(failed, fmt::format("{}; this is a bug in kbit, please report it", bug.what()));
  }
}

}  // namespace

std::span<const Command> commands() {
  static const std::array all{run_command(),       eval_command(),   inspect_command(),
                              quantize_command(),  train_command(),  plot_command(),
                              merge_command(),     export_command(), serve_command(),
                              tokenize_command(),  bench_command(),  doctor_command(),
                              completion_command()};
  return all;
}

}  // namespace kbit::cli

int main(int argc, char** argv) {
  return kbit::cli::run_program({argv + std::min(argc, 1), argv + argc});
}
