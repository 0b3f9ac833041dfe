#include "engine/grammar/regex.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"
#include "text/tokenizer/unicode.h"

namespace kbit::grammar {
namespace {

/// A set of characters in each dialect of regular expressions.
struct CharacterClass {
  static CharacterClass range(char32_t first, char32_t last) {
    return {{{first, last}}, {{first, last}}};
  }

  std::optional<char32_t> single() const {
    if (ecma != python || ecma.size() != 1 || ecma[0].first != ecma[0].second) return {};
    return ecma[0].first;
  }
  void add(const CharacterClass& other) {
    ecma.insert(ecma.end(), other.ecma.begin(), other.ecma.end());
    python.insert(python.end(), other.python.begin(), other.python.end());
  }
  CharacterClass negated() const { return {complement(ecma), complement(python)}; }
  Regex as_regex() const {
    return {Regex::Kind::characters, intersection(ecma, python),
            complement(intersection(complement(ecma), complement(python)))};
  }

  Characters ecma;
  /// For `\d` and `\w` this is a superset, since they change with the version of Unicode.
  Characters python;
};

CharacterClass digit_class() {
  static const Characters kNumbers = [] {
    constexpr char32_t kEndOfDigits = 0x20000;
    Characters found;
    for (char32_t code = 0; code < kEndOfDigits; ++code) {
      if (text::is_number(code)) found.emplace_back(code, code);
    }
    return complement(complement(found));
  }();
  return {{{'0', '9'}}, kNumbers};
}

CharacterClass word_class() {
  const Characters ascii{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  // The gaps are the commonest punctuation, symbols and emoji.
  CharacterClass word{ascii, ascii};
  word.add({{},
            {{0xAA, 0x200B},
             {0x200C, 0x200D},
             {0x203F, 0x2040},
             {0x2054, 0x2054},
             {0x2070, 0x209F},
             {0x20D0, 0x2FFF},
             {0x3005, 0x1F2FF},
             {0x1FB00, kLastCharacter}}});
  return word;
}

CharacterClass space_class() {
  const Characters common{{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},
                          {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029},
                          {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
  CharacterClass space{common, common};
  space.add({{{0xFEFF, 0xFEFF}}, {{0x1C, 0x1F}, {0x85, 0x85}}});
  return space;
}

bool may_match_nothing(const Regex& regex) {
  using enum Regex::Kind;
  if (regex.kind == choice) return std::ranges::any_of(regex.parts, may_match_nothing);
  if (regex.kind != sequence && regex.kind != repeat) return regex.kind != characters;
  return regex.count.min == 0 || std::ranges::all_of(regex.parts, may_match_nothing);
}

/// How many iterations of repetitions can match the empty string. The matcher tries them all.
double empty_iterations(const Regex& regex) {
  double iterations = 0;
  for (const Regex& part : regex.parts) iterations += empty_iterations(part);
  if (regex.kind != Regex::Kind::repeat || !may_match_nothing(regex.parts[0])) return iterations;
  const std::int64_t count = regex.count.is_limited() ? regex.count.max : regex.count.min + 1;
  return std::min<double>(static_cast<double>(count) * (1 + iterations), Count::kUnlimited);
}

class RegexParser {
 public:
  explicit RegexParser(std::string_view pattern) : whole_(pattern), rest_(pattern) {}

  Regex read() {
    Regex regex = choice(0);
    if (!rest_.empty()) throw unsupported("an unmatched )");
    constexpr int kMaxEmptyIterations = 1000;
    if (empty_iterations(regex) > kMaxEmptyIterations) {
      throw error("the pattern '{}' repeats parts that may be empty more than {} times", whole_,
                  kMaxEmptyIterations)
          .cure("write a{{0,2000}} rather than (a?){{2000}}");
    }
    return regex;
  }

 private:
  Error unsupported(std::string_view what) const {
    return error("the pattern '{}' has {}, which kbit cannot enforce", whole_, what)
        .cure("use only characters, classes, groups, |, repetition, ^, $ and lookahead");
  }

  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t take_character() {
    if (rest_.empty()) throw unsupported("an unfinished end");
    const utf8::Character character = utf8::first(rest_);
    rest_.remove_prefix(character.length);
    return character.code;
  }

  /// Reads a number of exactly so many `digits`, or of any length if that is 0.
  std::int32_t take_number(int base, size_t digits = 0) {
    const std::string_view text = digits != 0 ? rest_.substr(0, digits) : rest_;
    std::int32_t number = 0;
    const auto [end, status] = std::from_chars(text.begin(), text.end(), number, base);
    const size_t length = end - text.begin();
    if (status != std::errc() || number < 0 || length < digits) throw unsupported("a bad number");
    rest_.remove_prefix(length);
    return number;
  }

  /// Any other brace is an ordinary character.
  bool is_at_count() const {
    return rest_.starts_with('{') && rest_.find_first_of(",0123456789") == 1;
  }

  Regex choice(int depth) {
    constexpr int kMaxDepth = 32;
    if (depth > kMaxDepth) throw unsupported("groups that are nested too deeply");
    Regex any{Regex::Kind::choice};
    do {
      Regex& all = any.parts.emplace_back(Regex{Regex::Kind::sequence});
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')')
        all.parts.push_back(repeated(atom(depth)));
    } while (take("|"));
    return any;
  }

  Regex group(int depth) {
    Regex regex{Regex::Kind::sequence};
    if (take("?=")) {
      regex.kind = Regex::Kind::lookahead;
    } else if (take("?!")) {
      regex.kind = Regex::Kind::negative_lookahead;
    } else if (take("?<=") || take("?<!")) {
      throw unsupported("a lookbehind");
    } else if (take("?<") || take("?P<")) {
      while (!take(">")) take_character();
    } else if (!take("?:") && rest_.starts_with('?')) {
      throw unsupported("a flag or a special group");
    }
    regex.parts.push_back(choice(depth + 1));
    if (!take(")")) throw unsupported("an unmatched (");
    return regex;
  }

  Regex atom(int depth) {
    if (take("(")) return group(depth);
    if (take("^") || take("\\A")) return {Regex::Kind::start};
    if (take("$") || take("\\Z") || take("\\z")) return {Regex::Kind::end};
    if (rest_.find_first_of("*+?") == 0 || is_at_count())
      throw unsupported(fmt::format("a misplaced {}", rest_[0]));
    if (take(".")) {
      const CharacterClass breaks{{{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}, {{'\n', '\n'}}};
      return breaks.negated().as_regex();
    }
    return (take("[") ? bracketed() : characters()).as_regex();
  }

  Regex repeated(Regex part) {
    Regex repeat{.kind = Regex::Kind::repeat, .count = {}};
    if (take("+")) {
      repeat.count.min = 1;
    } else if (take("?")) {
      repeat.count.max = 1;
    } else if (is_at_count()) {
      take("{");
      repeat.count.min = take_number(10);
      if (!take(",")) {
        repeat.count.max = repeat.count.min;
      } else if (!rest_.starts_with('}')) {
        repeat.count.max = take_number(10);
      }
      if (!take("}") || repeat.count.is_empty()) throw unsupported("a bad count");
    } else if (!take("*")) {
      return part;
    }
    // A lazy repetition matches the same strings.
    take("?");
    repeat.parts.push_back(std::move(part));
    return repeat;
  }

  CharacterClass bracketed() {
    const bool is_negated = take("^");
    CharacterClass all;
    while (!take("]")) {
      if (rest_.starts_with("[:") && rest_.find(":]") < rest_.find(']'))
        throw unsupported("a POSIX class");
      CharacterClass some = characters();
      const std::optional<char32_t> first = some.single();
      if (first && !rest_.starts_with("-]") && take("-")) {
        const std::optional<char32_t> last = characters().single();
        if (!last || *last < *first) throw unsupported("a bad range");
        some = CharacterClass::range(*first, *last);
      }
      all.add(some);
    }
    return is_negated ? all.negated() : all;
  }

  CharacterClass characters() {
    char32_t code = take_character();
    if (code != '\\') return CharacterClass::range(code, code);
    code = take_character();
    if (code >= 0x80 || std::isalnum(static_cast<int>(code)) == 0)
      return CharacterClass::range(code, code);

    const int lower = std::tolower(static_cast<int>(code));
    if (lower == 'd' || lower == 'w' || lower == 's') {
      const CharacterClass named =
          lower == 'd' ? digit_class() : (lower == 'w' ? word_class() : space_class());
      return static_cast<char32_t>(lower) == code ? named : named.negated();
    }
    const size_t control = std::string_view("tnvfr").find(static_cast<char>(code));
    if (control != std::string_view::npos) {
      code = '\t' + control;
    } else if (code == 'x' || code == 'u') {
      code = take_number(16, code == 'x' ? 2 : 4);
    } else {
      throw unsupported(fmt::format("the escape \\{}", static_cast<char>(code)));
    }
    return CharacterClass::range(code, code);
  }

  std::string_view whole_;
  std::string_view rest_;
};

}  // namespace

Regex Regex::parse(std::string_view pattern) {
  constexpr size_t kMaxBytes = 4096;
  if (pattern.size() > kMaxBytes) throw error("a pattern has more than {} bytes", kMaxBytes);
  return RegexParser(pattern).read();
}

}  // namespace kbit::grammar
