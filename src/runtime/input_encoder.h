// Tokenizes and truncates the inputs of embedding models and classifiers.
#pragma once

#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/request_memory.h"
#include "text/chat/chat_format.h"

namespace kbit {

class InputTooLong : public Error {
 public:
  explicit InputTooLong(const Error& failure) : Error(failure) {}
};

struct InputFormat {
  const text::Tokenizer* tokenizer = nullptr;
  /// If set, a text is a user's message, and `prompt` is the system message.
  const text::ChatFormat* chat = nullptr;
  bool add_generation_prompt = false;
  /// What comes before each text.
  std::string prompt;
  bool add_special_tokens = true;
  /// Whether a plain text gets an EOS token, unless it ends in one.
  bool appends_eos = false;
  int max_tokens = std::numeric_limits<int>::max();
  /// As in EmbedOptions.
  std::optional<int> truncate_prompt_tokens;
  std::string truncation_side = "right";
};

/// The format's tokenizer and chat format must outlive it. Its methods throw InputTooLong for an
/// input that is too long and may not be truncated.
class InputEncoder {
 public:
  /// Throws if the truncation settings are invalid.
  explicit InputEncoder(InputFormat format);

  /// Truncation keeps the tokens that the tokenizer or the template puts around the text.
  std::vector<TokenId> encode(std::string_view text, Reservation& memory) const;
  std::vector<TokenId> encode(std::string_view text) const;
  /// Applies the limit to an input that is already tokenized.
  std::vector<TokenId> fit(std::vector<TokenId> ids) const;
  /// How many of an encoded text's tokens sentence-transformers counts as its prompt's.
  int prompt_tokens() const;

 private:
  std::vector<TokenId> tokenize(std::string_view text, Reservation& memory) const;
  /// Cuts between the first `leading` and the last `trailing` tokens.
  std::vector<TokenId> truncate(std::vector<TokenId> ids, size_t leading, size_t trailing) const;

  InputFormat format_;
  /// The number of tokens that are put before and after each text.
  size_t leading_ = 0;
  size_t trailing_ = 0;
};

}  // namespace kbit
