// What a row says, whichever container and shape it came in.
#pragma once

#include <string>
#include <variant>

#include <nlohmann/json.hpp>

#include "base/json.h"

namespace kbit::train {

/// Text that no chat template touches.
struct TextSample {
  std::string prompt;
  std::string completion;
  bool trains_prompt = false;
};

struct ChatSample {
  /// As `read_messages` gives them.
  Json messages = Json::array();
  /// The rest of a request: any of `tools`, `documents` and `chat_template_kwargs`.
  Json context = Json::object();
  /// So many messages are a prompt, even if they hold answers.
  size_t prompt_messages = 0;
  bool trains_prompt = false;

  /// Whether this message is an answer to learn. One that opens a chat answers nothing, and
  /// one with a weight of 0 is switched off.
  bool is_answer(size_t index) const {
    const Json& message = messages[index];
    return index > 0 && index >= prompt_messages && message["role"] == "assistant" &&
           message.value("weight", Json()) != 0;
  }
};

using Sample = std::variant<TextSample, ChatSample>;

}  // namespace kbit::train
