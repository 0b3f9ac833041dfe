#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/request_memory.h"
#include "kbit/tokenizer.h"
#include "text/byte_range.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/tokenizer_class.h"

namespace kbit {
class Repository;
}  // namespace kbit

namespace kbit::text {

/// Grows `memory` for the ids of a text of `bytes`. The result reserves the worst-case scratch
/// memory of tokenizing it, which is that of a single long word.
[[nodiscard]] Reservation reserve_to_encode(size_t bytes, Reservation& memory);

/// Turns text into token ids and back. Any number of threads may use one at once.
class Tokenizer {
 public:
  static std::shared_ptr<const Tokenizer> load(const Repository& repository,
                                               const TokenizerClass& tokenizer_class = {});
  static std::shared_ptr<const Tokenizer> from_json(std::string_view tokenizer_json);

  explicit Tokenizer(Pipeline pipeline);

  /// The string of a special token becomes that token. Throws an Error on invalid UTF-8.
  std::vector<TokenId> encode(std::string_view text, bool add_special_tokens) const;
  /// Works like `encode(text, false)`, except that a special token is not matched if it overlaps
  /// one of the `untrusted` ranges, which are sorted and disjoint.
  std::vector<TokenId> encode_guarded(std::string_view text,
                                      std::span<const ByteRange> untrusted) const;
  /// The result is always valid UTF-8. Ids that have no token give no text.
  std::string detokenize(std::span<const TokenId> ids, bool skip_special_tokens) const;

  /// `token` is written as in the vocabulary, such as "Ġthe" or "<|im_end|>".
  std::optional<TokenId> id_of(std::string_view token) const;
  /// Returns the token's string as in the vocabulary, or as matched for an added token. It is empty
  /// if `id` has no token.
  std::string_view spelling(TokenId id) const;
  bool is_special(TokenId id) const { return id >= 0 && id < size() && special_[id]; }
  /// Whether `id` is a token of the vocabulary, and neither special nor added.
  bool is_ordinary(TokenId id) const {
    return !spelling(id).empty() && !is_special(id) && !added_spellings_.contains(id);
  }
  /// The `eos_token` of tokenizer_config.json.
  std::optional<TokenId> eos_id() const { return pipeline_.eos_id; }
  /// The EOS id, and any other ids that stop generation though no config says so.
  std::span<const TokenId> stop_ids() const { return pipeline_.stop_ids; }
  /// The ids that `add_special_tokens` puts before a text, such as BOS.
  std::span<const TokenId> start_ids() const { return pipeline_.start_ids; }
  /// One more than the highest id. A model may have more rows than this.
  int size() const { return static_cast<int>(special_.size()); }

  const DetokenizerRules& detokenizer_rules() const { return pipeline_.detokenizer_rules; }
  /// Exposes the pipeline, for exporting the tokenizer in another format.
  const Pipeline& pipeline() const { return pipeline_; }

 private:
  void append_ids(std::string_view text, std::span<const ByteRange> untrusted,
                  std::vector<TokenId>& ids) const;

  Pipeline pipeline_;
  /// Whether each id is a special token.
  std::vector<bool> special_;
  std::map<TokenId, std::string> added_spellings_;
  /// Added tokens are found either before normalization or after it.
  AddedTokenFinder raw_tokens_;
  AddedTokenFinder normalized_tokens_;
};

}  // namespace kbit::text
