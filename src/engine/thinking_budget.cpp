#include "engine/thinking_budget.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/tokenizer/tokenizer.h"

namespace kbit {

ThinkingBudget::ThinkingBudget(int tokens, const text::OutputFormat& format,
                               const text::Tokenizer& tokenizer)
    : parser_(format),
      closer_(tokenizer.encode(format.reasoning_syntax->closer, /*add_special_tokens=*/false)),
      remaining_(tokens) {
  if (closer_.empty()) {
    throw error("the tokenizer cannot write {}, which ends the model's reasoning",
                format.reasoning_syntax->closer)
        .cure("leave the thinking budget out");
  }
}

void ThinkingBudget::force(std::span<float> logits) const {
  if (!must_close()) return;
  const TokenId token = closer_[forced_];
  if (token >= std::ssize(logits) || !std::isfinite(logits[token])) return;
  std::ranges::fill(logits, -HUGE_VALF);
  logits[token] = 0;
}

void ThinkingBudget::push(TokenId token, std::string_view piece,
                          std::optional<text::ByteRange> shown) {
  forced_ = must_close() && token == closer_[forced_] ? (forced_ + 1) % closer_.size() : 0;
  if (remaining_ > 0 && parser_.is_reasoning()) --remaining_;
  if (shown) parser_.mark_special(*shown);
  parser_.push(piece);
}

}  // namespace kbit
