// Chat formats that are built directly from token ids, which a Jinja template cannot do.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"
#include "base/request_memory.h"
#include "kbit/error.h"
#include "kbit/tokenizer.h"

namespace kbit::text {

class Tokenizer;

/// A conversation of plain texts.
struct PlainChat {
  struct Message {
    std::string role;
    std::string content;
    /// The whole message, for its other members.
    const Json* json;
  };

  /// Takes the result of `chat_variables`, which must outlive it. Throws an Error if that holds
  /// tools, documents, tool calls or content in parts.
  explicit PlainChat(const Json& variables);

  /// Returns the error for a message whose role is not `expected` at its position.
  Error bad_role(const Message& message, std::string_view expected) const;

  std::vector<Message> messages;
  bool add_generation_prompt;
};

/// Assembles a prompt from parts that are tokenized separately.
class PromptWriter {
 public:
  PromptWriter(const Tokenizer& tokenizer, bool allow_special_tokens, Reservation& memory)
      : tokenizer_(tokenizer), allow_special_tokens_(allow_special_tokens), memory_(memory) {}

  /// The token must exist.
  void token(TokenId id);
  void token(std::string_view spelling);
  /// The string of a special token stays ordinary text, unless special tokens are allowed.
  void text(std::string_view text);

  RenderedChat finish() { return std::move(prompt_); }

 private:
  const Tokenizer& tokenizer_;
  bool allow_special_tokens_;
  Reservation& memory_;
  RenderedChat prompt_;
};

struct ChatBuilder {
  /// Empty if the model has no such format.
  std::function<void(const PlainChat&, PromptWriter&)> write;
  /// Returns the Jinja template that yields the same ids in llama.cpp. It is set if `write` is.
  std::function<std::string(const Tokenizer&)> as_template;
  /// Whether `write` reads a message's member `tools`. If not, only a template can.
  bool reads_tools = false;

  /// Whether this result of `chat_variables` needs a template instead.
  bool declines(const Json& variables) const;
};

}  // namespace kbit::text
