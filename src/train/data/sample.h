// The content of a row, independent of its file format and schema.
#pragma once

#include <string>
#include <variant>

#include <nlohmann/json.hpp>

#include "base/json.h"

namespace kbit::train {

/// Plain text, to which no chat template is applied.
struct TextSample {
  std::string prompt;
  std::string completion;
  bool trains_prompt = false;
};

struct ChatSample {
  /// The messages, as `read_messages` returns them.
  Json messages = Json::array();
  /// The rest of a request: any of `tools`, `documents` and `chat_template_kwargs`.
  Json context = Json::object();
  /// This many leading messages are the prompt, even if they include assistant turns.
  size_t prompt_messages = 0;
  bool trains_prompt = false;

  /// Whether message `index` is an answer to train on. An assistant message that opens a chat is
  /// not, nor is one with a weight of 0.
  bool is_answer(size_t index) const {
    const Json& message = messages[index];
    return index > 0 && index >= prompt_messages && message["role"] == "assistant" &&
           message.value("weight", Json()) != 0;
  }
};

using Sample = std::variant<TextSample, ChatSample>;

}  // namespace kbit::train
