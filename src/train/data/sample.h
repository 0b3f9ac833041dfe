// The content of a row, independent of its file format and schema.
#pragma once

#include <cstddef>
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
  bool has_answer() const {
    for (size_t i = 0; i < messages.size(); ++i) {
      if (is_answer(i)) return true;
    }
    return false;
  }
  /// Returns the messages from `begin` up to `end`.
  Json slice(size_t begin, size_t end) const {
    return Json::array_t(messages.begin() + static_cast<std::ptrdiff_t>(begin),
                         messages.begin() + static_cast<std::ptrdiff_t>(end));
  }
};

using Sample = std::variant<TextSample, ChatSample>;

}  // namespace kbit::train
