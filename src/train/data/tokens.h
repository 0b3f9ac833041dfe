// Token-level helpers for labelling: EOS tokens, and tokenizing a continuation.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "train/data/dataset.h"

namespace kbit::train {

using TokenIds = std::vector<TokenId>;

/// The EOS tokens, at which the model stops when it is served.
class EndTokens {
 public:
  /// `eos_token` is the user's choice, or empty.
  EndTokens(const ModelText& model, const std::string& eos_token);

  /// Returns the token that ends a row unless a template has its own. Throws an Error if there is
  /// none.
  TokenId default_id() const;
  const TokenIds& ids() const { return ids_; }
  bool contains(TokenId id) const;
  /// Returns the EOS token that `text` ends with, ignoring trailing white space.
  std::optional<TokenId> ending(std::string_view text) const;
  /// Returns `text` without a trailing EOS token.
  std::string_view strip(std::string_view text) const;

 private:
  const text::Tokenizer& tokenizer_;
  /// The default EOS token comes first.
  TokenIds ids_;
};

bool starts_with(std::span<const TokenId> ids, std::span<const TokenId> start);
/// Adds `ids` to the end of `example`.
void extend(Example& example, std::span<const TokenId> ids, bool trained);

/// Tokenizes `text` as a continuation of other text, so without the space that some tokenizers
/// prepend. No special token is recognized in its first `guarded` bytes.
TokenIds encode_continuation(const text::Tokenizer& tokenizer, std::string_view text,
                             size_t guarded);

/// Returns the ids for the text of `ids` from byte `offset` on, even if a token spans that offset.
TokenIds ids_from(const text::Tokenizer& tokenizer, std::span<const TokenId> ids, size_t offset);

}  // namespace kbit::train
