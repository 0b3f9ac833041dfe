#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/pattern.h"

namespace kbit::text {

/// How spellings become text, in the order that the rules apply. None looks ahead, so text can be
/// streamed.
struct DetokenizerRules {
  struct Replacement {
    Pattern pattern;
    std::string text;
    /// What to write instead within the first token.
    std::string text_at_start;
  };

  std::string separator;
  std::vector<Replacement> replacements;
  /// Spellings are in GPT-2's alphabet.
  bool byte_level = false;
  /// "<0x0A>" is a byte.
  bool byte_fallback = false;
  /// Taken from the start of the text, up to `strip_count` times.
  std::string strip;
  size_t strip_count = 0;
};

/// The bytes that one token adds to a text, before any are stripped.
std::string token_bytes(const DetokenizerRules& rules, std::string_view spelling,
                        bool is_first = false);

/// Turns the spellings of one sequence into valid UTF-8. `rules` must outlive it.
class Detokenizer {
 public:
  explicit Detokenizer(const DetokenizerRules& rules)
      : rules_(&rules), strip_left_(rules.strip_count) {}

  /// The characters that this token completes. An empty spelling is no token.
  std::string push(std::string_view spelling);
  /// Gives up on an incomplete character.
  std::string finish() { return release(true); }

 private:
  std::string release(bool at_end);

  const DetokenizerRules* rules_;
  std::string bytes_;
  bool at_start_ = true;
  size_t strip_left_;
};

}  // namespace kbit::text
