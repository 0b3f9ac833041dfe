#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/utf8.h"
#include "cli/commands/commands.h"
#include "cli/loading.h"
#include "cli/output.h"

namespace kbit::cli {

void tokenize_command(Parser& parser) {
  enum class Input { prompt, text, messages };
  Setting<Input> input;
  const auto source = [&](Input kind, const char* placeholder) {
    return Value{Arity::one, placeholder,
                 [&input, kind](const Given& given) { input.set(kind, given); }};
  };
  bool special_tokens = true;
  parser.section(
      "Input",
      {
          {"prompt", source(Input::prompt, "TEXT"), "This text, without the chat template"},
          {"text", source(Input::text, "FILE"), "The text of a file, likewise"},
          {"messages", source(Input::messages, "FILE"),
           "A chat, through its template: a JSON object with messages, and optionally tools, "
           "add_generation_prompt and chat_template_kwargs"},
          {"special-tokens", toggle(special_tokens),
           "Add the start and end tokens that the tokenizer puts around a text (on)"},
      });
  Loading loading(parser, Loading::Scope::tokenizer);
  parser.example("HuggingFaceTB/SmolLM2-135M-Instruct --prompt \"Hello, world\"");
  parser.example("./my-model --messages chat.json --json");
  if (!parser.parse()) return;
  if (!input.value()) {
    throw UsageError("there is nothing to tokenize",
                     "give --prompt TEXT, --text FILE or --messages FILE");
  }

  if (input.value() == Input::messages) {
    parser.note_unused("special-tokens", "on --messages, whose template places them");
  } else {
    parser.note_unused(kChatOptions, "without --messages");
  }

  const Given& given = input.source();
  const bool in_file = input.value() != Input::prompt;
  const std::string content = in_file ? read_file(given.text) : given.text;
  utf8::require_valid(content, in_file ? given.text : given.name);
  const Tokenizer tokenizer = Tokenizer::load(loading.name(), loading.for_tokenizer());
  const RenderedChat result =
      input.value() == Input::messages
          ? tokenizer.render(Conversation::from_json(content))
          : RenderedChat{content, tokenizer.encode(content, special_tokens)};

  if (!parser.json()) return print(fmt::format("{}\n", fmt::join(result.ids, " ")));
  print_json({{"ids", result.ids}, {"text", result.text}});
}

}  // namespace kbit::cli
