// The parsers' view of the tokens.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/syntax/lexer.h"

namespace kbit::jinja {

class TokenStream {
 public:
  explicit TokenStream(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  const Token& peek(size_t ahead = 0) const;
  const Token& next();
  int line() const { return peek().line; }

  bool at(Token::Kind kind) const { return peek().kind == kind; }
  /// Whether the token is this symbol or name.
  bool at(std::string_view text, size_t ahead = 0) const;
  /// Moves past the token if it is this symbol or name.
  bool take(std::string_view text);
  void expect(std::string_view text);
  const std::string& expect_name();
  void expect_tag_end();
  /// Throws an Error that says what was expected, and what is there instead.
  [[noreturn]] void reject(std::string_view expected) const;

  /// One level of a parser's recursion. Bounds the use of the stack.
  class Level {
   public:
    explicit Level(TokenStream& stream);
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;
    ~Level() { --stream_.depth_; }

   private:
    TokenStream& stream_;
  };

 private:
  std::vector<Token> tokens_;
  size_t position_ = 0;
  int depth_ = 0;
};

}  // namespace kbit::jinja
