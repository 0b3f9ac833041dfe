#include "cli/commands/answerer.h"

#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "cli/output.h"

namespace kbit::cli {
namespace {

std::string speed_of(const Generation& generation) {
  const auto prefilled = std::ssize(generation.prompt_ids);
  const auto generated = std::ssize(generation.ids);
  std::string line = fmt::format(
      "prefill: {}, {:.0f} tokens/s; decode: {}", counted(prefilled, "token"),
      static_cast<double>(prefilled) / generation.prefill_seconds, counted(generated, "token"));
  // The first token comes from prefill, so it does not count towards the decode rate.
  if (generated > 1) {
    line += fmt::format(", {:.1f} tokens/s",
                        static_cast<double>(generated - 1) / generation.decode_seconds);
  }
  if (generation.accepted_tokens > 0) {
    line += fmt::format("; {} of {} accepted", generation.accepted_tokens,
                        counted(generation.draft_tokens, "draft token"));
  }
  return line;
}

std::string_view without_reasoning(std::string_view text) {
  constexpr std::string_view kCloser = "\n</think>\n\n";
  if (!text.starts_with("<think>\n")) return text;
  const size_t end = text.find(kCloser);
  return end != std::string_view::npos ? text.substr(end + kCloser.size()) : std::string_view();
}

}  // namespace

Answerer::Answerer(Model& model, Style style) : model_(model), style_(std::move(style)) {
  if (!style_.raw && !model.tokenizer().has_chat_template()) {
    if (style_.system) {
      throw error("--system needs a chat template, and the model has none")
          .cure("give one with --chat-template, or leave out --system");
    }
    log::info("note: the model has no chat template, so it continues the text as it is");
    style_.raw = true;
  }
  forget();
}

Generation Answerer::answer(std::string_view prompt, const TextCallback& on_text) {
  if (style_.raw) return model_.generate(prompt, style_.generation, on_text);

  Conversation conversation = history_;
  conversation.add("user", prompt);
  std::string shown;
  try {
    Generation generation = model_.chat(conversation, style_.generation, [&](auto piece) {
      shown += piece;
      if (on_text) on_text(piece);
    });
    history_ = conversation.add("assistant", generation.content, generation.reasoning);
    return generation;
  } catch (const Interrupted&) {
    const std::string_view content = without_reasoning(shown);
    if (!content.empty()) history_ = conversation.add("assistant", content);
    throw;
  }
}

void Answerer::print_answer(std::string_view prompt) {
  Generation generation;
  try {
    generation = answer(prompt, print);
  } catch (const Interrupted&) {
    print("\n");
    throw;
  }
  print("\n");
  log::info("{}", speed_of(generation));
  if (generation.finish_reason != "length" ||
      style_.generation.max_tokens == std::ssize(generation.ids)) {
    return;
  }
  const int context = model_.info().context;
  if (std::ssize(generation.prompt_ids) + std::ssize(generation.ids) >= context) {
    log::warning("the answer was cut off, because the context of {} tokens is full", context);
  } else {
    log::warning(
        "the answer was cut off at max_new_tokens of generation_config.json; "
        "--max-tokens overrides it");
  }
}

void Answerer::forget() {
  history_ = Conversation();
  if (style_.system) history_.add("system", *style_.system);
}

}  // namespace kbit::cli
