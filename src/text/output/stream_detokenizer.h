#pragma once

#include <memory>
#include <span>
#include <string>

#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/tokenizer.h"

namespace kbit::text {

/// Decodes ids as they are generated. Every piece is valid UTF-8, and the pieces add up to the
/// text of all the ids.
class StreamDecoder {
 public:
  /// `prompt` only tells whether the text is still at its start, where some tokenizers strip a
  /// space.
  explicit StreamDecoder(std::shared_ptr<const Tokenizer> tokenizer,
                         std::span<const TokenId> prompt = {}, bool skip_special_tokens = true);

  /// The characters that `id` completes, which may be none.
  std::string push(TokenId id);
  /// The same, even for a special token.
  std::string push_shown(TokenId id) { return decoder_.push(tokenizer_->spelling(id)); }
  /// U+FFFD if the last id ended inside a character.
  std::string finish() { return decoder_.finish(); }

 private:
  std::shared_ptr<const Tokenizer> tokenizer_;
  Decoder decoder_;
  bool skip_special_tokens_;
};

}  // namespace kbit::text
