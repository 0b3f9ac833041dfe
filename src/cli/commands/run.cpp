#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/log.h"
#include "cli/commands/answerer.h"
#include "cli/commands/chat.h"
#include "cli/commands/commands.h"
#include "cli/loading.h"
#include "cli/output.h"

namespace kbit::cli {
namespace {

Options generation_options(GenerateOptions& options) {
  // vLLM's -1 and transformers' 0 both mean no limit.
  const auto top_k = [&](const Given& given) { options.top_k = std::max(0, read_int(given, -1)); };
  return {
      {"max-tokens",
       integer(options.max_tokens, 1),
       "Most tokens to generate (the model's limit, or until it stops)",
       {"max-new-tokens"}},
      {"temperature", real(options.temperature, 0), "Higher is more varied; 0 is greedy"},
      {"top-p", real(options.top_p, 0, 1), "Keep the likeliest tokens that add up to X"},
      {"top-k", {Arity::one, "N", top_k}, "Keep the N likeliest tokens; 0 keeps all"},
      {"min-p", real(options.min_p, 0, 1), "Drop tokens less than X times as likely as the best"},
      {"repetition-penalty", positive(options.repetition_penalty),
       "Above 1, discourage tokens that have appeared"},
      {"seed", seed(options.seed), "Makes sampling repeatable"},
      {"stop", texts("TEXT", options.stop), "End the answer before any of these"},
      {"ignore-eos", toggle(options.ignore_eos), "Go on past the model's end token"},
  };
}

bool input_is_pipe_or_file() {
  struct stat status{};
  return fstat(STDIN_FILENO, &status) == 0 && (S_ISFIFO(status.st_mode) || S_ISREG(status.st_mode));
}

std::string read_input() {
  // A script may have left its own input open, in which case we would seem to hang.
  constexpr int kPatienceMilliseconds = 2000;
  pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
  if (poll(&input, 1, kPatienceMilliseconds) == 0) {
    log::info("waiting for text on standard input; add `< /dev/null` if none will come");
  }
  return Descriptor(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)).read_all("standard input");
}

/// The argument, followed by whatever is piped in.
std::string whole_prompt(const std::optional<std::string>& argument, bool raw) {
  if (argument && !input_is_pipe_or_file()) return *argument;
  std::string piped = read_input();
  // The line end that `echo` adds is no part of a message.
  if (!raw && piped.ends_with('\n')) piped.pop_back();
  if (argument) return piped.empty() ? *argument : *argument + "\n\n" + piped;
  if (piped.empty()) {
    throw UsageError("there is no prompt, and no terminal to chat on",
                     "give the prompt as an argument, or pipe it in");
  }
  return piped;
}

}  // namespace

void run_command(Parser& parser) {
  std::optional<std::string> prompt;
  Answerer::Style style;
  std::optional<bool> raw;
  parser.section("Prompt",
                 {{"system", text("TEXT", style.system), "The system message"},
                  {"raw", toggle(raw),
                   "Continue the text, without the chat template (if fine-tuned on plain text)"}});
  parser.section("Generation (defaults come from the model; otherwise greedy)",
                 generation_options(style.generation));
  Loading loading(parser);
  parser.positional({"prompt", text("PROMPT", prompt),
                     "Text from a pipe follows it. With neither, a chat starts"},
                    Parser::Need::optional);
  parser.example("HuggingFaceTB/SmolLM2-135M-Instruct \"Why is the sky blue?\"");
  parser.example("HuggingFaceTB/SmolLM2-1.7B-Instruct \"Summarize this.\" < notes.txt");
  parser.example("./my-model --system \"Answer briefly.\" --temperature 0.7");
  if (!parser.parse()) return;
  loading.join_ranks();

  const TokenizerOptions& options = loading.for_tokenizer();
  if (raw == true) {
    if (style.system) throw contradiction("--raw", "--system");
    if (!options.chat_template.empty()) throw contradiction("--raw", "--chat-template");
    if (!options.chat_template_kwargs.empty())
      throw contradiction("--raw", "--chat-template-kwargs");
    parser.note_unused("allow-special-tokens", "with --raw, which always allows them");
  }
  const bool interactive = !prompt && isatty(STDIN_FILENO) != 0;
  if (interactive && parser.json()) {
    throw UsageError("--json needs a prompt", "give one as an argument, or pipe it in");
  }

  Model model = loading.load_model();
  const bool asks_for_chat =
      style.system || !options.chat_template.empty() || !options.chat_template_kwargs.empty();
  style.raw = raw.value_or(model.info().takes_plain_text && !asks_for_chat);
  if (style.raw && !raw) {
    log::info(
        "note: the model was fine-tuned on plain text, so it continues the text as it is; "
        "--no-raw applies the chat template");
  }
  Answerer answerer(model, style);
  if (interactive) return chat(answerer);
  const std::string question = whole_prompt(prompt, answerer.raw());
  if (!parser.json()) return answerer.print_answer(question);

  const Generation generation = answerer.answer(question);
  print_json({
      {"text", generation.text},
      {"prompt_ids", generation.prompt_ids},
      {"ids", generation.ids},
      {"finish_reason", generation.finish_reason},
      {"seconds",
       {{"load", model.info().load_seconds},
        {"prefill", generation.prefill_seconds},
        {"decode", generation.decode_seconds}}},
      {"model", describe_as_json(model.info())},
  });
}

}  // namespace kbit::cli
