#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/json.h"
#include "formats/repository.h"
#include "text/added_tokens.h"
#include "text/pipeline.h"

namespace kbit::text {

/// The tokens that transformers keeps in tokenizer_config.json, or in the older
/// special_tokens_map.json.
class TokenizerConfig {
 public:
  /// Neither file need exist.
  explicit TokenizerConfig(const Repository& repository);

  /// Such as "eos_token".
  const std::map<std::string, AddedToken>& named_tokens() const { return named_; }
  /// Adds the tokens that `pipeline` lacks, and sets its end token.
  void apply(Pipeline& pipeline) const;

 private:
  void read_special_tokens(const Json& object, const fs::path& file);

  /// In order of their ids.
  std::map<TokenId, AddedToken> listed_;
  std::map<std::string, AddedToken> named_;
  std::vector<AddedToken> unnamed_;
};

}  // namespace kbit::text
