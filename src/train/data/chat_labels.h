// Finds what to train in a conversation, by asking the chat format that serving uses.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "text/chat/chat_format.h"
#include "train/data/sample.h"
#include "train/data/tokens.h"

namespace kbit::train {

struct LabelledChat {
  /// Not yet cut to length.
  std::vector<Example> examples;
  /// Some answer's reasoning has no place in the format.
  bool lost_reasoning = false;
  /// Unless empty, the text that closes an answer and holds no token at which the model stops.
  std::string non_stop_closing;
};

/// Each answer is trained after the very ids that serving would send for it, up to and including
/// its end token. Answers share an example for as long as each prompt continues the one before.
class ChatLabeller {
 public:
  /// The references must outlive it.
  ChatLabeller(text::ChatFormat format, const text::Tokenizer& tokenizer, const EndTokens& ends);

  /// Gives up after the first prompt of `max_length` tokens or more. Throws an Error if the format
  /// refuses the conversation.
  LabelledChat label(ChatSample chat, std::int64_t max_length) const;

 private:
  /// What follows a prompt. Only `trained` is learned.
  struct Reply {
    TokenIds lead;
    TokenIds trained;
    TokenIds tail;
  };

  RenderedChat render(const ChatSample& chat, Json messages, bool as_prompt) const;
  std::string detokenized(const TokenIds& ids) const;
  /// What `message` adds to `prompt`, if it leaves that as it is.
  std::optional<TokenIds> continuation(const ChatSample& chat, Json history,
                                       const RenderedChat& prompt, const Json& message) const;
  /// The ids of `message`, without anything that the format puts before an answer.
  TokenIds without_header(const ChatSample& chat, const Json& message) const;
  Reply answer_to(const ChatSample& chat, size_t index, const RenderedChat& prompt) const;
  /// Makes `answer.trained` end where the model is to stop.
  void close(const ChatSample& chat, size_t index, Reply& answer, LabelledChat& result) const;
  /// For formats that write nothing after an answer.
  TokenId end_after(const ChatSample& chat, size_t index) const;
  /// What the format writes after an answer.
  std::string closing(const ChatSample& chat) const;
  Example whole(const ChatSample& chat) const;

  text::ChatFormat format_;
  const text::Tokenizer& tokenizer_;
  const EndTokens& ends_;
};

}  // namespace kbit::train
