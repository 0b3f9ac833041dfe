#include "kbit/tokenizer.h"

#include <utility>

#include <nlohmann/json.hpp>

#include "base/json_numbers.h"
#include "base/utf8.h"
#include "model/adapter/adapter_base.h"
#include "runtime/model_state.h"

namespace kbit {

Conversation::Conversation() : json_(R"({"messages":[]})") {}

Conversation Conversation::from_json(std::string_view json) {
  Json request = parse_json_as_spelled(json, "the conversation");
  if (request.is_array()) request = Json{{"messages", std::move(request)}};
  if (!request.is_object() || !request.contains("messages") || !request["messages"].is_array()) {
    throw error("the conversation has no list of messages")
        .cure(R"(write it as {{"messages": [{{"role": "user", "content": "Hi"}}]}})");
  }
  Conversation conversation;
  conversation.json_ = dump_json(request);
  return conversation;
}

Conversation& Conversation::add(std::string_view role, std::string_view content,
                                std::string_view reasoning) {
  utf8::require_valid(role, "the role");
  utf8::require_valid(content, "the message");
  utf8::require_valid(reasoning, "the reasoning");
  Json request = parse_json_as_spelled(json_, "the conversation");
  request["messages"].push_back({{"role", role}, {"content", content}});
  if (!reasoning.empty()) request["messages"].back()["reasoning_content"] = reasoning;
  json_ = dump_json(request);
  return *this;
}

Tokenizer Tokenizer::load(const std::string& model, const TokenizerOptions& options) {
  const ModelFiles files = ModelFiles::open(model, options);
  TokenizerOptions completed = options;
  if (files.adapter) {
    completed.chat_template_kwargs =
        AdapterBase::read(*files.adapter).template_kwargs_with(options.chat_template_kwargs);
  }
  return Tokenizer(std::make_shared<State>(files.repository, completed));
}

std::vector<TokenId> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  return state_->tokenizer->encode(text, add_special_tokens);
}

std::string Tokenizer::decode(std::span<const TokenId> ids, bool skip_special_tokens) const {
  return state_->tokenizer->detokenize(ids, skip_special_tokens);
}

bool Tokenizer::has_chat_template() const {
  return state_->chat.has_value();
}

RenderedChat Tokenizer::render(const Conversation& conversation) const {
  return state_->require_chat().render(
      parse_json_as_spelled(conversation.json(), "the conversation"));
}

}  // namespace kbit
