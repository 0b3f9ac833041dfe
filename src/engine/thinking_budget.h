// Ends a model's reasoning at a token budget, by forcing the tokens that close it. This is budget
// forcing (Muennighoff et al., "s1: Simple test-time scaling"), and vLLM's `thinking_token_budget`.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "text/byte_range.h"
#include "text/output/output_parser.h"

namespace kbit {

/// The state of one sequence's budget. It parses the output as the reply will, so the two agree on
/// which tokens are reasoning.
class ThinkingBudget {
 public:
  /// `format` must allow reasoning, and have its special markers set.
  ThinkingBudget(int tokens, const text::OutputFormat& format, const text::Tokenizer& tokenizer);

  /// Whether a token may be forced now, or after up to `draft_tokens` more.
  bool may_force(int draft_tokens) const { return remaining_ <= draft_tokens; }
  /// Masks all tokens but the closer's next one, if the reasoning must end. A token that is already
  /// masked is not forced.
  void force(std::span<float> logits) const;
  /// Takes the next token and its text. `shown` is as in `Event`.
  void push(TokenId token, std::string_view piece, std::optional<text::ByteRange> shown);

 private:
  bool must_close() const { return remaining_ == 0 && parser_.is_reasoning(); }

  text::OutputParser parser_;
  std::vector<TokenId> closer_;
  int remaining_;
  /// How many of the closer's tokens have been forced.
  size_t forced_ = 0;
};

}  // namespace kbit
