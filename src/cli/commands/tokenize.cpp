#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/utf8.h"
#include "cli/commands/commands.h"
#include "cli/output.h"

namespace kbit::cli {
namespace {

void tokenize_input(options::TokenizeArguments& arguments, const Parser& parser) {
  using Input = options::TokenizeArguments::Input;
  const options::Setting<Input>& input = arguments.input;
  if (!input.value()) {
    throw UsageError("there is nothing to tokenize",
                     "give --prompt TEXT, --text FILE or --messages FILE");
  }

  if (input.value() == Input::messages) {
    parser.note_unused("special-tokens", "on --messages, whose template places them");
  } else {
    parser.note_unused(options::chat_template_group(arguments.load), "without --messages");
  }

  const options::Given& given = input.given();
  const bool in_file = input.value() != Input::prompt;
  const std::string content = in_file ? read_file(given.text) : given.text;
  utf8::require_valid(content, in_file ? given.text : given.name);
  const Tokenizer tokenizer = Tokenizer::load(arguments.model, arguments.load);
  const RenderedChat result =
      input.value() == Input::messages
          ? tokenizer.render(Conversation::from_json(content))
          : RenderedChat{content, tokenizer.encode(content, arguments.special_tokens)};

  if (!arguments.json) return print(fmt::format("{}\n", fmt::join(result.ids, " ")));
  print_json({{"ids", result.ids}, {"text", result.text}});
}

}  // namespace

Command tokenize_command() {
  return make_command("tokenize", "Show the token ids of a text or a chat", tokenize_input,
                      {"HuggingFaceTB/SmolLM2-135M-Instruct --prompt \"Hello, world\"",
                       "./my-model --messages chat.json --json"});
}

}  // namespace kbit::cli
