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

/// The behaviour that transformers takes from a tokenizer's Python class rather than its files. The
/// default describes a tokenizer.json, which needs none.
struct TokenizerClass {
  enum class Format { tokenizer_json, sentencepiece, tiktoken, tekken, vocab_and_merges };
  Format format = Format::tokenizer_json;

  /// For byte-level formats, the pre-tokenizer's regular expression.
  std::string split_pattern;
  std::optional<NormalForm> normal_form;
  /// Which segments between added tokens get a leading space. A SentencePiece model must also set
  /// `add_dummy_prefix`.
  PrependScheme prepend_scheme = PrependScheme::none;

  /// Defaults for tokens such as "eos_token" that tokenizer_config.json does not set.
  std::map<std::string, std::string> named_tokens;
  /// Tokens that are numbered in order after the vocabulary. Their flags override the config's.
  std::vector<AddedToken> extra_tokens;
  /// Tokens of the vocabulary that are special.
  std::vector<TokenId> special_ids;

  bool add_bos_token = false;
  bool add_eos_token = false;
  /// The `extra_tokens` that start every text, and those that stop generation.
  std::vector<std::string> start_tokens;
  std::vector<std::string> stop_tokens;

  /// The builder overrides a template in tokenizer_config.json, but not chat_template.jinja.
  ChatBuilder chat_builder;
};

}  // namespace kbit::text
