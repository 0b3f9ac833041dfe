#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kbit/tokenizer.h"
#include "text/chat/chat_builder.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/prepend_scheme.h"
#include "text/tokenizer/unicode.h"

namespace kbit::text {

/// What a tokenizer's files leave to its Python class. A tokenizer.json leaves nothing, and is the
/// default.
struct TokenizerClass {
  enum class Format { tokenizer_json, sentencepiece, tiktoken, vocab_and_merges };
  Format format = Format::tokenizer_json;

  /// For the formats made of bytes: the regular expression whose matches are the pieces.
  std::string split_pattern;
  std::optional<NormalForm> normal_form;
  /// Which stretches between added tokens start with an extra space. A SentencePiece model must
  /// ask for it too.
  PrependScheme prepend_scheme = PrependScheme::none;

  /// Such as "eos_token", where tokenizer_config.json is silent.
  std::map<std::string, std::string> named_tokens;
  /// Numbered in order after the vocabulary. Their flags override the config's.
  std::vector<AddedToken> extra_tokens;
  /// Tokens of the vocabulary that mark structure.
  std::vector<TokenId> special_ids;

  bool add_bos_token = false;
  bool add_eos_token = false;
  /// Those of `extra_tokens` that start every text, and those that end an answer.
  std::vector<std::string> start_tokens;
  std::vector<std::string> stop_tokens;

  /// Comes before a template in tokenizer_config.json, and after one in a file of its own.
  ChatBuilder chat_builder;
};

}  // namespace kbit::text
