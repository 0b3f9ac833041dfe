#include "text/output/stream_detokenizer.h"

#include <utility>

namespace kbit::text {

StreamDetokenizer::StreamDetokenizer(std::shared_ptr<const Tokenizer> tokenizer,
                                     std::span<const TokenId> prompt, bool skip_special_tokens)
    : tokenizer_(std::move(tokenizer)),
      detokenizer_(tokenizer_->detokenizer_rules()),
      skip_special_tokens_(skip_special_tokens) {
  for (const TokenId id : prompt) {
    if (!push(id).empty()) break;
  }
  detokenizer_.finish();
}

std::string StreamDetokenizer::push(TokenId id) {
  if (skip_special_tokens_ && tokenizer_->is_special(id)) return {};
  return push_shown(id);
}

}  // namespace kbit::text
