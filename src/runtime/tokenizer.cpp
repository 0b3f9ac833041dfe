#include "kbit/tokenizer.h"

#include <utility>

#include <nlohmann/json.hpp>

#include "base/json_numbers.h"
#include "base/utf8.h"
#include "model/adapter/adapter_base.h"
#include "runtime/model_state.h"

namespace kbit {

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
