#pragma once

#include <memory>
#include <span>
#include <string>

#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/tokenizer.h"

namespace kbit::text {

/// Detokenizes ids as they are generated. Every piece is valid UTF-8, and the pieces add up to the
/// text of all the ids.
class StreamDetokenizer {
 public:
  /// `prompt` only tells whether the text is still at its start, where some tokenizers strip a
  /// space.
  explicit StreamDetokenizer(std::shared_ptr<const Tokenizer> tokenizer,
                             std::span<const TokenId> prompt = {}, bool skip_special_tokens = true);

  /// Returns the characters that `id` completes, which may be none.
  std::string push(TokenId id);
  /// Works like `push`, but never skips a special token.
  std::string push_shown(TokenId id) { return detokenizer_.push(tokenizer_->spelling(id)); }
  /// Returns U+FFFD if the last id ended inside a character.
  std::string finish() { return detokenizer_.finish(); }

 private:
  std::shared_ptr<const Tokenizer> tokenizer_;
  Detokenizer detokenizer_;
  bool skip_special_tokens_;
};

}  // namespace kbit::text
