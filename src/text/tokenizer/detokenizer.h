#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/pattern.h"

namespace kbit::text {

/// How token strings become text (`decoder` in tokenizer.json), in the order that the rules apply.
/// No rule looks ahead, so text can be streamed.
struct DetokenizerRules {
  struct Replacement {
    Pattern pattern;
    std::string text;
    /// The replacement to use within the first token.
    std::string text_at_start;
  };

  std::string separator;
  std::vector<Replacement> replacements;
  /// Whether token strings are in GPT-2's byte-level alphabet.
  bool byte_level = false;
  /// Whether a token such as "<0x0A>" is one byte.
  bool byte_fallback = false;
  /// `strip` is removed from the start of the text, up to `strip_count` times.
  std::string strip;
  size_t strip_count = 0;
};

/// Returns the bytes that one token adds to a text, before any are stripped.
std::string token_bytes(const DetokenizerRules& rules, std::string_view spelling,
                        bool is_first = false);

/// Turns the token strings of one sequence into valid UTF-8. `rules` must outlive it.
class Detokenizer {
 public:
  explicit Detokenizer(const DetokenizerRules& rules)
      : rules_(&rules), strip_left_(rules.strip_count) {}

  /// Returns the characters that this token completes. An empty string is ignored.
  std::string push(std::string_view spelling);
  /// Flushes an incomplete character as U+FFFD.
  std::string finish() { return release(true); }

 private:
  std::string release(bool at_end);

  const DetokenizerRules* rules_;
  std::string bytes_;
  bool at_start_ = true;
  size_t strip_left_;
};

}  // namespace kbit::text
