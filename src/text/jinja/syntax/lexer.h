// Splits a template into tokens, and handles comments, raw blocks and whitespace control.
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
  /// The source text, except that a string literal is unquoted and unescaped.
  std::string text;
  int line;
};

/// Follows Jinja's options `trim_blocks` and `lstrip_blocks`. The last token is of kind `end`.
std::vector<Token> tokenize(std::string_view source);

}  // namespace kbit::jinja
