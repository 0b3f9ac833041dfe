#include "text/chat/chat_builder.h"

#include <algorithm>
#include <optional>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/tokenizer/tokenizer.h"

namespace kbit::text {
namespace {

bool has_items(const Json& object, const char* key) {
  return object.contains(key) && !object[key].empty();
}

Error no_place_for(std::string_view what) {
  return error("this model's chat format has no place for {}", what)
      .cure("write it into the text of a message, or give a template with --chat-template FILE");
}

}  // namespace

PlainChat::PlainChat(const Json& variables)
    : add_generation_prompt(variables["add_generation_prompt"].get<bool>()) {
  for (const char* key : {"tools", "documents"}) {
    if (has_items(variables, key)) throw no_place_for(fmt::format("the list of {}", key));
  }
  for (const Json& message : variables["messages"]) {
    const std::string name = fmt::format("messages[{}]", messages.size());
    if (has_items(message, "tool_calls")) throw no_place_for(name + ".tool_calls");
    const Json content = message.value("content", Json(""));
    if (!content.is_string()) throw no_place_for("the list in " + name + ".content");
    messages.push_back({message["role"].get<std::string>(), content.get<std::string>(), &message});
  }
}

Error PlainChat::bad_role(const Message& message, std::string_view expected) const {
  return error("messages[{}] has the role '{}', where this model's chat format needs {}",
               &message - messages.data(), message.role, expected)
      .cure("change the conversation, or give a template with --chat-template FILE");
}

void PromptWriter::token(TokenId id) {
  KBIT_CHECK(id >= 0 && id < tokenizer_.size());
  prompt_.text += tokenizer_.spelling(id);
  prompt_.ids.push_back(id);
}

void PromptWriter::token(std::string_view spelling) {
  token(tokenizer_.id_of(spelling).value_or(-1));
}

void PromptWriter::text(std::string_view text) {
  const Reservation working = reserve_to_encode(text.size(), memory_);
  const ByteRange whole{0, text.size()};
  const std::vector<TokenId> ids = allow_special_tokens_
                                       ? tokenizer_.encode(text, false)
                                       : tokenizer_.encode_guarded(text, {&whole, 1});
  prompt_.text += text;
  prompt_.ids.insert(prompt_.ids.end(), ids.begin(), ids.end());
}

bool ChatBuilder::declines(const Json& variables) const {
  const Json& messages = variables["messages"];
  const auto lists_tools = [](const Json& message) { return has_items(message, "tools"); };
  return !write || (!reads_tools && std::any_of(messages.begin(), messages.end(), lists_tools));
}

}  // namespace kbit::text
