#include <algorithm>
#include <array>
#include <cstdlib>
#include <new>
#include <span>
#include <string>
#include <vector>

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

constexpr std::array kCommands{
    Command{"run", "Answer a prompt, or chat", run_command},
    Command{"eval", "Measure a model's loss and perplexity on a text or on rows", eval_command},
    Command{"inspect", "Show how a model would be stored, and if it fits in memory",
            inspect_command},
    Command{"quantize", "Write a model as a bitsandbytes checkpoint", quantize_command},
    Command{"train", "Fine-tune a model with a LoRA adapter", train_command},
    Command{"merge", "Write base plus adapter as one checkpoint", merge_command},
    Command{"export", "Write a model or a fine-tune as GGUF, for llama.cpp and Ollama",
            export_command},
    Command{"serve", "Serve a model and its adapters over OpenAI's API", serve_command},
    Command{"tokenize", "Show the token ids of a text or a chat", tokenize_command},
    Command{"bench", "Time prefill and decoding, or training", bench_command},
    Command{"doctor", "Show what kbit would use on this machine, and check it", doctor_command},
    Command{"completion", "Print a script that completes commands and options in a shell",
            completion_command},
};

std::string overview() {
  std::string rows;
  for (const Command& command : kCommands) rows += help_row(command.name, command.summary, 12);
  return fmt::format(
      "Runs and fine-tunes Hugging Face models, quantized to 4 or 8 bits as they load.\n\n"
      "Usage: kbit COMMAND [ARGUMENTS] [OPTIONS]\n\n{}\n"
      "Try: kbit run HuggingFaceTB/SmolLM2-135M-Instruct \"Why is the sky blue?\"\n"
      "`kbit COMMAND --help` lists a command's options; `kbit --version` gives the version.\n",
      rows);
}

const Command& command_named(const std::string& name) {
  const std::string cure = "`kbit --help` lists the commands";
  std::vector<std::string> known{"--help", "--version"};
  for (const Command& command : kCommands) {
    if (command.name == name) return command;
    known.emplace_back(command.name);
  }
  const auto guess = nearest(name, known);
  throw UsageError(fmt::format("unknown command '{}'", name),
                   guess ? fmt::format("did you mean {}?", *guess) : cure);
}

ExitStatus dispatch(std::vector<std::string> words) {
  if (words.empty()) {
    log::info("{}", trim(overview()));
    return wrong_usage;
  }
  if (words[0] == "help") {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  if (words[0] == "--help" || words[0] == "-h") {
    print(overview());
  } else if (words[0] == "--version") {
    print(fmt::format("kbit {}\n", version()));
  } else if (words[0] == "--follow" && words.size() == 2) {
    LoadOptions options;
    options.tensor_parallel_size = to_number<int>(words[1]).value_or(0);
    join_ranks(options);
    throw UsageError("--follow is for the ranks that kbit starts", "use --tensor-parallel-size");
  } else if (words[0] == "--check-gpu" && words.size() == 2) {
    print(run_gpu_check(to_number<int>(words[1]).value_or(-1)) + "\n");
  } else {
    const Command& command = command_named(words[0]);
    Parser parser(command.name, command.summary, std::span(words).subspan(1));
    command.run(parser);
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
  return kCommands;
}

}  // namespace kbit::cli

int main(int argc, char** argv) {
  return kbit::cli::run_program({argv + std::min(argc, 1), argv + argc});
}
