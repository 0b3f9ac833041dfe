#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "base/strings.h"
#include "base/time_span.h"
#include "cli/commands/answerer.h"
#include "cli/commands/chat.h"
#include "cli/commands/classification.h"
#include "cli/commands/commands.h"
#include "cli/commands/loading.h"
#include "cli/output.h"
#include "kbit/ranks.h"
#include "options/groups.h"

namespace kbit::cli {
namespace {

bool input_is_pipe_or_file() {
  struct stat status{};
  return fstat(STDIN_FILENO, &status) == 0 && (S_ISFIFO(status.st_mode) || S_ISREG(status.st_mode));
}

std::string read_input() {
  // A script may have left its own input open, and then kbit would seem to hang.
  constexpr int kPatienceMilliseconds = 2000;
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  if (poll(&input, 1, kPatienceMilliseconds) == 0) {
    log::info("waiting for text on standard input; add `< /dev/null` if none will come");
  }
  return Descriptor(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)).read_all("standard input");
}

/// Returns the argument, followed by any text that is piped in.
std::string whole_prompt(const std::optional<std::string>& argument, bool raw) {
  if (argument && !input_is_pipe_or_file()) return *argument;
  std::string piped = read_input();
  // The line end that `echo` adds is not part of the message.
  if (!raw && piped.ends_with('\n')) piped.pop_back();
  if (argument) return piped.empty() ? *argument : *argument + "\n\n" + piped;
  if (piped.empty()) {
    throw UsageError("there is no prompt, and no terminal to chat on",
                     "give the prompt as an argument, or pipe it in");
  }
  return piped;
}

bool asks_for_chat(const options::RunArguments& arguments) {
  return arguments.system || arguments.response || !arguments.load.chat_template.empty() ||
         !arguments.load.chat_template_kwargs.empty();
}

/// Returns the options of batch inference, with the server's defaults for throughput.
BatchInferenceOptions batch_options(const options::RunArguments& arguments, const Parser& parser) {
  if (arguments.prompt) throw options::contradiction("--data", "a prompt");
  if (arguments.response) throw options::contradiction("--data", "--response");
  BatchInferenceOptions batch = arguments.batch;
  if (batch.output_file.empty())
    throw UsageError("there is nowhere to write", "give -o FILE.jsonl");
  static_cast<LoadOptions&>(batch) = arguments.load;
  const ServeOptions serving;
  if (parser.given("max-num-seqs") == nullptr) batch.max_num_seqs = serving.max_num_seqs;
  if (!batch.gpu_memory_utilization) batch.gpu_memory_utilization = serving.gpu_memory_utilization;
  batch.generation = arguments.generation;
  batch.system = arguments.system.value_or("");
  batch.raw = arguments.raw.value_or(false);
  batch.detects_raw = !arguments.raw && !asks_for_chat(arguments);
  return batch;
}

void run_on_data(const options::RunArguments& arguments, const Parser& parser) {
  const BatchInferenceOptions batch = batch_options(arguments, parser);
  BatchInferenceResult result;
  try {
    result = run_batch_inference(arguments.model, batch);
  } catch (const Interrupted&) {
    log::info("run the same command{} to resume", batch.overwrite ? " without --overwrite" : "");
    throw;
  }
  if (result.failed_rows > 0)
    log::warning("{} failed; see the column generation_error", counted(result.failed_rows, "row"));
  if (arguments.json) {
    return print_json({{"rows", result.rows},
                       {"resumed_rows", result.resumed_rows},
                       {"failed_rows", result.failed_rows},
                       {"generated_tokens", result.generated_tokens},
                       {"seconds", result.seconds}});
  }
  std::string figures = time_span(result.seconds);
  if (result.generated_tokens > 0) {
    figures += fmt::format(", {:.0f} tokens/s",
                           static_cast<double>(result.generated_tokens) / result.seconds);
  }
  if (result.resumed_rows > 0)
    figures += fmt::format(", {} from an earlier run", counted(result.resumed_rows, "row"));
  print(fmt::format("wrote {} to {}: {}\n", counted(result.rows, "row"),
                    printable(batch.output_file), figures));
}

void run_model(options::RunArguments& arguments, const Parser& parser) {
  using options::contradiction;
  const std::optional<std::string>& prompt = arguments.prompt;
  const std::optional<bool> raw = arguments.raw;
  const LoadOptions& load = arguments.load;
  Answerer::Style style{.system = arguments.system, .generation = arguments.generation};
  join_ranks(load);

  if (raw == true) {
    if (style.system) throw contradiction("--raw", "--system");
    if (arguments.response) throw contradiction("--raw", "--response");
    if (!load.chat_template.empty()) throw contradiction("--raw", "--chat-template");
    if (!load.chat_template_kwargs.empty()) throw contradiction("--raw", "--chat-template-kwargs");
    parser.note_unused("allow-special-tokens", "with --raw, which always allows them");
  }
  if (!arguments.batch.data_paths().empty()) return run_on_data(arguments, parser);
  if (!arguments.batch.output_file.empty())
    throw UsageError("-o is for batch inference", "give --data FILE, or redirect the output");
  parser.note_unused(options::batch_inference_group(arguments.batch), "without --data");
  const bool interactive = !prompt && isatty(STDIN_FILENO) != 0;
  if (interactive && arguments.json) {
    throw UsageError("--json needs a prompt", "give one as an argument, or pipe it in");
  }

  Model model = load_model(arguments.model, load);
  style.raw = raw.value_or(model.info().takes_plain_text && !asks_for_chat(arguments));
  if (!model.info().labels.empty()) {
    if (interactive)
      throw UsageError("there is no text to classify", "give one as an argument, or pipe it in");
    parser.note_unused(options::generation_group(arguments.generation), "with a classifier");
    return print_classification(model, arguments, whole_prompt(prompt, /*raw=*/false), style.raw);
  }
  if (arguments.response) {
    throw UsageError("--response is for a model that scores it, but this is a language model",
                     "leave it out, or give a reward model");
  }
  if (style.raw && !raw) {
    log::info(
        "note: the model was fine-tuned on plain text, so it continues the text as it is; "
        "--no-raw applies the chat template");
  }
  Answerer answerer(model, style);
  if (interactive) return chat(answerer);
  const std::string question = whole_prompt(prompt, answerer.raw());
  if (!arguments.json) return answerer.print_answer(question);

  const Generation generation = answerer.answer(question);
  print_json({
      {"text", generation.text},
      {"reasoning", generation.reasoning},
      {"content", generation.content},
      {"prompt_ids", generation.prompt_ids},
      {"ids", generation.ids},
      {"finish_reason", generation.finish_reason},
      {"draft_tokens", generation.draft_tokens},
      {"accepted_tokens", generation.accepted_tokens},
      {"seconds",
       {{"load", model.info().load_seconds},
        {"prefill", generation.prefill_seconds},
        {"decode", generation.decode_seconds}}},
      {"model", describe_as_json(model.info())},
  });
}

}  // namespace

Command run_command() {
  return make_command("run", "Answer a prompt, chat, or classify a text", run_model,
                      {"HuggingFaceTB/SmolLM2-135M-Instruct \"Why is the sky blue?\"",
                       "HuggingFaceTB/SmolLM2-1.7B-Instruct \"Summarize this.\" < notes.txt",
                       "./my-model --data prompts.jsonl -o answers.jsonl",
                       "./my-model --system \"Answer briefly.\" --temperature 0.7"});
}

}  // namespace kbit::cli
