#include "text/jinja/syntax/token_stream.h"

#include <algorithm>

#include "base/error.h"

namespace kbit::jinja {

const Token& TokenStream::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& TokenStream::next() {
  const Token& token = peek();
  ++position_;
  return token;
}

bool TokenStream::at(std::string_view text, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::symbol || token.kind == Token::Kind::name) &&
         token.text == text;
}

bool TokenStream::take(std::string_view text) {
  if (!at(text)) return false;
  next();
  return true;
}

void TokenStream::expect(std::string_view text) {
  if (!take(text)) reject(fmt::format("'{}'", text));
}

const std::string& TokenStream::expect_name() {
  if (!at(Token::Kind::name)) reject("a name");
  return next().text;
}

void TokenStream::expect_tag_end() {
  if (!at(Token::Kind::tag_end)) reject("the end of the tag");
  next();
}

void TokenStream::reject(std::string_view expected) const {
  if (at(Token::Kind::end)) throw error("expected {}, but the template ends", expected);
  if (at(Token::Kind::string)) throw error("expected {}, but found a string", expected);
  throw error("expected {}, but found '{}'", expected, peek().text);
}

TokenStream::Level::Level(TokenStream& stream) : stream_(stream) {
  constexpr int kMaxDepth = 100;
  if (stream.depth_ == kMaxDepth) {
    throw error("blocks and brackets are nested more than {} levels deep", kMaxDepth);
  }
  ++stream.depth_;
}

}  // namespace kbit::jinja
