// The tokenizer and chat templates in a GGUF file's keys.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "formats/gguf/keys.h"
#include "formats/repository.h"
#include "text/tokenizer/formats/gguf_conventions.h"
#include "text/tokenizer/pipeline.h"

namespace kbit::text {

/// Only `pipeline` and `tokenizer_json` build the vocabulary, so all else is quick.
class GgufTokenizer {
 public:
  /// Returns nothing unless the model is a GGUF file with tokens. `repository` must outlive the
  /// result.
  static std::optional<GgufTokenizer> of(const Repository& repository);

  /// Throws if kbit does not implement the tokenizer's model or its pre-tokenizer.
  Pipeline pipeline() const;
  /// Returns the same tokenizer in the format of the `tokenizers` library.
  std::string tokenizer_json() const;

  /// The special tokens by the names that transformers gives them, such as "eos_token".
  std::map<std::string, std::string> named_tokens() const;
  /// The tokens that end generation, EOS first. A file names too few, so these include the ones
  /// that llama.cpp knows by their spelling, and the chat template's end of turn.
  std::vector<TokenId> stop_ids() const;
  /// The chat templates by name. llama.cpp also puts BOS before a chat whose template writes none,
  /// so such a template is changed to write it.
  std::map<std::string, std::string> chat_templates() const;

 private:
  explicit GgufTokenizer(const gguf::Keys& keys);

  /// `name` is "bos", "eos" and so on.
  std::optional<TokenId> named_id(std::string_view name) const;
  bool is_special(TokenId id) const;
  bool adds_bos() const;
  /// Returns null if the tokenizer is not byte-level, or its pre-tokenizer is not known.
  const GgufPreTokenizer* find_pre_tokenizer() const;

  Bpe read_bpe() const;
  Vocabulary read_vocabulary() const;
  std::vector<Bpe::Merge> listed_merges(const Vocabulary& vocabulary) const;
  std::vector<Bpe::Merge> scored_merges(const Vocabulary& vocabulary) const;
  /// Returns the members of tokenizer.json other than the model and the added tokens.
  Json steps() const;
  Json byte_level_steps() const;
  Json sentencepiece_steps() const;
  Json post_processor() const;

  /// Returns what a template makes of a question and an answer, or nothing if it fails.
  std::optional<std::string> render_sample(std::string_view source) const;
  std::optional<TokenId> end_of_turn() const;

  const gguf::Keys* keys_;
  /// The value of `tokenizer.ggml.model`.
  std::string_view model_;
  // These two are indexed by token id.
  std::vector<std::string_view> tokens_;
  std::vector<GgufTokenType> types_;
};

}  // namespace kbit::text
