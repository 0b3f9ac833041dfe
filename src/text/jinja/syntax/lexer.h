// Cuts a template into tokens. Comments, raw blocks and whitespace control end here.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kbit::jinja {

struct Token {
  enum class Kind : std::uint8_t {
    text,
    /// Punctuation, an operator, or the `{{` or `{%` that starts a tag.
    symbol,
    name,
    string,
    integer,
    real,
    /// The `}}` or `%}` that ends a tag.
    tag_end,
    end,
  };

  Kind kind;
  /// As it was written, but a string is without its quotes and escapes.
  std::string text;
  int line;
};

/// Follows Jinja's options `trim_blocks` and `lstrip_blocks`. The last token is of kind `end`.
std::vector<Token> tokenize(std::string_view source);

}  // namespace kbit::jinja
