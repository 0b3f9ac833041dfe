// What labelling needs of a tokenizer.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "train/data/dataset.h"

namespace kbit::train {

using TokenIds = std::vector<TokenId>;

/// The tokens at which a served model stops.
class EndTokens {
 public:
  /// `eos_token` is the user's choice, or empty.
  EndTokens(const ModelText& model, const std::string& eos_token);

  /// The one that ends a row unless a template says otherwise. Throws an Error if there is none.
  TokenId default_id() const;
  bool contains(TokenId id) const;
  /// The one whose spelling ends `text`, if nothing but white space follows that.
  std::optional<TokenId> ending(std::string_view text) const;
  /// `text` without that one.
  std::string_view strip(std::string_view text) const;

 private:
  const text::Tokenizer& tokenizer_;
  /// The usual one comes first.
  TokenIds ids_;
};

bool starts_with(std::span<const TokenId> ids, std::span<const TokenId> start);
/// Adds `ids` to the end of `example`.
void extend(Example& example, std::span<const TokenId> ids, bool trained);

/// The ids of `text` as a model would write it after other text: without the space that some
/// tokenizers put first. Its first `guarded` bytes spell no special token.
TokenIds encode_continuation(const text::Tokenizer& tokenizer, std::string_view text,
                             size_t guarded);

/// The ids that spell the decoded text of `ids` from the byte `offset` on, even if a token reaches
/// across that.
TokenIds ids_from(const text::Tokenizer& tokenizer, std::span<const TokenId> ids, size_t offset);

}  // namespace kbit::train
