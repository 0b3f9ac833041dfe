// Computes the loss mask of a conversation, by rendering it with the chat format that serving uses.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "text/chat/chat_format.h"
#include "text/output/output_syntax.h"
#include "train/compat_version.h"
#include "train/data/sample.h"
#include "train/data/tokens.h"

namespace kbit::train {

struct LabelledChat {
  /// The examples, before truncation.
  std::vector<Example> examples;
  /// Whether the chat format dropped some answer's reasoning.
  bool lost_reasoning = false;
  /// The text that closes an answer, if it contains no token at which the model stops.
  std::string non_stop_closing;
};

/// Each answer is trained after exactly the ids that serving would send as its prompt, up to and
/// including its EOS token. Answers share an example while each prompt extends the previous one.
class ChatLabeller {
 public:
  /// The arguments must outlive the labeller.
  ChatLabeller(text::ChatFormat format, const text::Tokenizer& tokenizer, const EndTokens& ends,
               CompatVersion compat);

  /// Labels answers up to the first whose prompt has `max_length` tokens or more. Throws an Error
  /// if the format rejects the conversation.
  LabelledChat label(ChatSample chat, std::int64_t max_length) const;
  /// Returns the ids that the format writes for a whole chat, with the generation prompt if
  /// `as_prompt`.
  TokenIds tokenize(ChatSample chat, bool as_prompt) const;

 private:
  /// The tokens after a prompt. `lead` closes an empty reasoning block, and is in the loss from
  /// CompatVersion::v3 on. `tail` never is.
  struct Reply {
    TokenIds lead;
    TokenIds trained;
    TokenIds tail;
  };

  /// Makes each assistant message one answer of the model, with its reasoning as a member.
  void normalize(ChatSample& chat) const;
  RenderedChat render(const ChatSample& chat, Json messages, bool as_prompt) const;
  std::string detokenized(const TokenIds& ids) const;
  /// Returns the ids that `message` appends to `prompt`, or nothing if it rewrites the prompt.
  std::optional<TokenIds> continuation(const ChatSample& chat, Json history,
                                       const RenderedChat& prompt, const Json& message) const;
  /// Returns the ids of `message`, without the header that the format puts before an answer.
  TokenIds without_header(const ChatSample& chat, const Json& message) const;
  /// Returns the reply that closes the prompt's reasoning block as the format would, and then
  /// answers. Returns nothing if the format writes no reasoning after this prompt.
  std::optional<Reply> skip_reasoning(const ChatSample& chat, size_t index,
                                      const RenderedChat& prompt, Json message) const;
  Reply answer_to(const ChatSample& chat, size_t index, const RenderedChat& prompt) const;
  /// Makes `answer.trained` end where the model is to stop.
  void close(const ChatSample& chat, size_t index, Reply& answer, LabelledChat& result) const;
  /// Returns the EOS token to append, for formats that write nothing after an answer.
  TokenId end_after(const ChatSample& chat, size_t index) const;
  /// Returns the text that the format writes after an answer.
  std::string closing(const ChatSample& chat) const;
  Example whole(const ChatSample& chat) const;

  text::ChatFormat format_;
  const text::Tokenizer& tokenizer_;
  const EndTokens& ends_;
  CompatVersion compat_;
  text::OutputSyntax syntax_;
  /// The markers of a reasoning block that a prompt may open.
  const text::ReasoningSyntax* tags_ = &text::kThinkTags;
  /// Whether the format writes a message's `reasoning_content`.
  bool renders_reasoning_ = false;
  /// Whether a system message may have to join one of the user's, as it does in serving.
  bool moves_system_text_ = false;
};

}  // namespace kbit::train
