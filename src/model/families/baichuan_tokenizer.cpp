// Baichuan's tokenizer class and chat format, which has a role token before each turn and none
// after it.
#include <nlohmann/json.hpp>

#include "model/families/tokenizer_classes.h"
#include "text/tokenizer/tokenizer.h"

namespace kbit {

text::TokenizerClass baichuan_tokenizer_class(const Config& settings,
                                              const Repository& repository) {
  text::TokenizerClass tokenizer_class = sentencepiece_tokenizer_class(settings);
  const Config generation = config_or_empty(repository, "generation_config.json");
  const TokenId user = generation.get<int>("user_token_id").value_or(195);
  const TokenId assistant = generation.get<int>("assistant_token_id").value_or(196);
  const bool is_base = !generation.keys().empty() && !generation.has("user_token_id");
  if (is_base) return tokenizer_class;

  tokenizer_class.special_ids = {user, assistant};
  // No original checkpoint has a chat template, so one that does is a fine-tune trained with it.
  if (settings.has("chat_template")) return tokenizer_class;
  tokenizer_class.chat_builder.write = [=](const text::PlainChat& chat,
                                           text::PromptWriter& prompt) {
    for (const text::PlainChat::Message& message : chat.messages) {
      if (message.role == "user" || message.role == "assistant") {
        prompt.token(message.role == "user" ? user : assistant);
      } else if (message.role != "system" || &message != chat.messages.data()) {
        throw chat.bad_role(message, "user or assistant, or system at the start");
      }
      prompt.text(message.content);
    }
    if (chat.add_generation_prompt) prompt.token(assistant);
  };
  tokenizer_class.chat_builder.as_template = [=](const text::Tokenizer& tokenizer) {
    const auto quoted = [&](TokenId id) { return Json(tokenizer.spelling(id)).dump(); };
    return fmt::format("{{%- set marks = {{'system': '', 'user': {}, 'assistant': {} }} %}}\n{}",
                       quoted(user), quoted(assistant),
                       "{%- for message in messages %}{{ marks[message.role] + message.content }}"
                       "{% endfor %}{{ marks['assistant'] if add_generation_prompt else '' }}");
  };
  return tokenizer_class;
}

}  // namespace kbit
