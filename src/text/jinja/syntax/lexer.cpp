#include "text/jinja/syntax/lexer.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "text/jinja/located_error.h"
#include "text/jinja/values/text_operations.h"
#include "text/jinja/values/unicode.h"

namespace kbit::jinja {
namespace {

/// Jinja makes every line end in "\n", and drops one at the very end.
std::string normalize_newlines(std::string_view source) {
  std::string result;
  for (size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) result += source[at] == '\r' ? '\n' : source[at];
  }
  if (result.ends_with('\n')) result.pop_back();
  return result;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source) {}

  std::vector<Token> run() {
    try {
      while (read_text_and_tag()) {
      }
    } catch (const Error& failure) {
      throw at_line(line_, failure);
    }
    emit(Token::Kind::end, "", offset_);
    return std::move(tokens_);
  }

 private:
  /// A tag such as `{%- raw %}`: where it ends, and the sign before its `%}`, if any.
  struct BareTag {
    size_t end;
    char sign;
  };

  char at(size_t offset) const { return offset < source_.size() ? source_[offset] : '\0'; }
  bool has(size_t offset, std::string_view text) const {
    return source_.substr(offset).starts_with(text);
  }
  /// The `-` or `+` that controls whitespace, if there is one here.
  char sign_at(size_t offset) const {
    return at(offset) == '-' || at(offset) == '+' ? at(offset) : '\0';
  }
  size_t after_sign(size_t offset) const { return sign_at(offset) != 0 ? offset + 1 : offset; }

  void move_to(size_t offset) {
    line_ += static_cast<int>(std::ranges::count(source_.substr(offset_, offset - offset_), '\n'));
    offset_ = offset;
  }

  void emit(Token::Kind kind, std::string_view text, size_t end) {
    tokens_.push_back({.kind = kind, .text = std::string(text), .line = line_});
    move_to(end);
  }

  void emit_until(Token::Kind kind, size_t end) {
    emit(kind, source_.substr(offset_, end - offset_), end);
  }

  bool read_text_and_tag() {
    size_t tag = source_.find('{', offset_);
    while (tag != kNotFound && at(tag + 1) != '{' && at(tag + 1) != '%' && at(tag + 1) != '#') {
      tag = source_.find('{', tag + 1);
    }
    if (tag == kNotFound) {
      if (offset_ < source_.size()) emit_until(Token::Kind::text, source_.size());
      return false;
    }
    read_text_before(tag);
    if (at(tag + 1) == '#') {
      skip_comment();
    } else if (const std::optional<BareTag> raw = match_bare_tag(tag, "raw")) {
      read_raw(*raw);
    } else {
      read_tag();
    }
    return true;
  }

  void read_text_before(size_t tag) {
    std::string_view text = source_.substr(offset_, tag - offset_);
    if (sign_at(tag + 2) == '-') {
      text = text.substr(0, trailing_space(text));
    } else if (sign_at(tag + 2) != '+' && at(tag + 1) != '{') {
      const size_t last_line = text.rfind('\n') + 1;
      const bool starts_line = last_line > 0 || offset_ == 0 || at(offset_ - 1) == '\n';
      if (starts_line && skip_space(text, last_line) == text.size()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) emit(Token::Kind::text, text, tag);
    move_to(tag);
  }

  /// Where the text begins after a tag that ends at `end`.
  size_t after_tag(size_t end, char sign, bool trims_newline) const {
    if (sign == '-') return skip_space(source_, end);
    return trims_newline && sign != '+' && at(end) == '\n' ? end + 1 : end;
  }

  void skip_comment() {
    const size_t body = after_sign(offset_ + 2);
    const size_t close = source_.find("#}", body);
    if (close == kNotFound) throw error("a comment is never closed").cure("end it with '#}}'");
    move_to(after_tag(close + 2, close > body ? sign_at(close - 1) : '\0', true));
  }

  std::optional<BareTag> match_bare_tag(size_t tag, std::string_view name) const {
    if (!has(tag, "{%")) return std::nullopt;
    const size_t word = skip_space(source_, after_sign(tag + 2));
    if (!has(word, name)) return std::nullopt;
    const size_t close = skip_space(source_, word + name.size());
    if (!has(after_sign(close), "%}")) return std::nullopt;
    return BareTag{.end = after_sign(close) + 2, .sign = sign_at(close)};
  }

  void read_raw(const BareTag& open) {
    for (size_t tag = open.end; (tag = source_.find("{%", tag)) != kNotFound; ++tag) {
      if (const std::optional<BareTag> close = match_bare_tag(tag, "endraw")) {
        move_to(after_tag(open.end, open.sign, false));
        read_text_before(tag);
        move_to(after_tag(close->end, close->sign, true));
        return;
      }
    }
    throw error("a raw block is never closed").cure("end it with 'endraw'");
  }

  void read_tag() {
    const bool block = at(offset_ + 1) == '%';
    const std::string_view closer = block ? "%}" : "}}";
    emit(Token::Kind::symbol, source_.substr(offset_, 2), after_sign(offset_ + 2));
    // Inside a dict, `}}` is two braces.
    int open_braces = 0;
    for (move_to(skip_space(source_, offset_)); offset_ < source_.size();
         move_to(skip_space(source_, offset_))) {
      const char sign = sign_at(offset_);
      if (open_braces == 0 && has(after_sign(offset_), closer) && (block || sign != '+')) {
        emit(Token::Kind::tag_end, closer, after_tag(after_sign(offset_) + 2, sign, block));
        return;
      }
      if (at(offset_) == '{') ++open_braces;
      if (at(offset_) == '}' && open_braces > 0) --open_braces;
      read_token();
    }
  }

  void read_token() {
    constexpr std::array<std::string_view, 6> kPairs = {"//", "**", "==", "!=", "<=", ">="};
    const Character first = character_at(source_, offset_);
    if (first.code == '"' || first.code == '\'') {
      read_string();
    } else if (has_digit(offset_)) {
      read_number();
    } else if (first.code == '_' || is_letter(first.code)) {
      read_name();
    } else if (std::ranges::count(kPairs, source_.substr(offset_, 2)) > 0) {
      emit_until(Token::Kind::symbol, offset_ + 2);
    } else if (std::string_view("+-*/%~[](){}<>=.:|,").find(at(offset_)) != kNotFound) {
      emit_until(Token::Kind::symbol, offset_ + 1);
    } else {
      throw error("unexpected character '{}'", encode(first.code));
    }
  }

  size_t end_of_word(size_t offset) const {
    while (offset < source_.size()) {
      const Character character = character_at(source_, offset);
      if (character.code != '_' && !is_alphanumeric(character.code)) break;
      offset = character.end;
    }
    return offset;
  }

  void read_name() {
    // Names are limited in length, because a look-up counts as one step however long the name is.
    constexpr size_t kMaxBytes = 256;
    const size_t end = end_of_word(offset_);
    if (end - offset_ > kMaxBytes) throw error("a name is longer than {} bytes", kMaxBytes);
    emit_until(Token::Kind::name, end);
  }

  bool has_digit(size_t offset) const { return at(offset) >= '0' && at(offset) <= '9'; }

  size_t end_of_digits(size_t offset) const {
    while (has_digit(offset) || (at(offset) == '_' && has_digit(offset + 1))) ++offset;
    return offset;
  }

  void read_number() {
    if (at(offset_) == '0' && std::string_view("xXoObB").find(at(offset_ + 1)) != kNotFound) {
      emit_until(Token::Kind::integer, end_of_word(offset_));
      return;
    }
    const size_t whole = end_of_digits(offset_);
    size_t end = whole;
    // In `rows.0.1`, both numbers are indices.
    if (at(offset_ - 1) != '.') {
      if (at(end) == '.' && has_digit(end + 1)) end = end_of_digits(end + 1);
      if ((at(end) == 'e' || at(end) == 'E') && has_digit(after_sign(end + 1))) {
        end = end_of_digits(after_sign(end + 1));
      }
    }
    emit_until(end == whole ? Token::Kind::integer : Token::Kind::real, end);
  }

  void read_string() {
    std::string text;
    size_t offset = offset_ + 1;
    while (at(offset) != at(offset_)) {
      if (offset >= source_.size()) throw error("a string is never closed");
      const char byte = source_[offset++];
      text += byte == '\\' ? read_escape(offset) : std::string(1, byte);
    }
    emit(Token::Kind::string, text, offset + 1);
  }

  /// Reads what follows a backslash, as Python does.
  std::string read_escape(size_t& offset) const {
    constexpr std::string_view kLetters = "\\'\"abfnrtv";
    constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const char letter = at(offset);
    if (const size_t known = kLetters.find(letter); known != kNotFound || letter == '\n') {
      ++offset;
      return letter == '\n' ? "" : std::string(1, kMeanings[known]);
    }
    if (letter == 'N') throw error("the escape \\N is not supported").cure("use \\u instead");
    const bool octal = letter >= '0' && letter <= '7';
    const size_t hexadecimal = std::string_view("xuU").find(letter);
    if (!octal && hexadecimal == kNotFound) return "\\";

    if (!octal) ++offset;
    const size_t width = octal ? 3 : size_t{2} << hexadecimal;
    const std::string_view digits = source_.substr(offset, width);
    std::uint32_t code = 0;
    const size_t read =
        std::from_chars(digits.data(), digits.data() + digits.size(), code, octal ? 8 : 16).ptr -
        digits.data();
    if ((!octal && read < width) || !is_scalar_value(code)) {
      throw error("the escape \\{}{} is no character", letter, digits.substr(0, read));
    }
    offset += read;
    return encode(code);
  }

  std::string_view source_;
  size_t offset_ = 0;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  const std::string normalized = normalize_newlines(source);
  return Lexer(normalized).run();
}

}  // namespace kbit::jinja
