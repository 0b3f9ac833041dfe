#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/json.h"
#include "formats/repository.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/tokenizer_class.h"

namespace kbit::text {

/// The tokens that transformers keeps in tokenizer_config.json, or in the older
/// special_tokens_map.json and added_tokens.json.
class TokenizerConfig {
 public:
  /// None of the files has to exist. `tokenizer_class` must outlive this object.
  TokenizerConfig(const Repository& repository, const TokenizerClass& tokenizer_class);

  /// Returns the special tokens by name, such as "eos_token".
  const std::map<std::string, AddedToken>& named_tokens() const { return named_; }
  /// Adds the tokens that `pipeline` lacks, and sets its BOS and EOS tokens.
  void apply(Pipeline& pipeline) const;

 private:
  void read_special_tokens(const Json& object, const fs::path& file);
  void read_added_tokens(const fs::path& file);

  const TokenizerClass& tokenizer_class_;
  /// The added tokens that the config lists, by id.
  std::map<TokenId, AddedToken> listed_;
  std::map<std::string, AddedToken> named_;
  std::vector<AddedToken> unnamed_;
};

}  // namespace kbit::text
