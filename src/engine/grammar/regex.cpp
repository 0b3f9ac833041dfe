#include "engine/grammar/regex.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "base/error.h"
#include "base/utf8.h"

namespace kbit::grammar {
namespace {

Characters complement(Characters characters) {
  std::ranges::sort(characters);
  Characters others;
  char32_t next = 0;
  for (const auto& [first, last] : characters) {
    if (first > next) others.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kLastCharacter) others.emplace_back(next, kLastCharacter);
  return others;
}

/// How many iterations of repetitions can match the empty string. The matcher tries them all.
double empty_iterations(const Regex& regex) {
  double iterations = 0;
  for (const Regex& part : regex.parts) iterations += empty_iterations(part);
  if (regex.kind != Regex::Kind::repeat || regex.parts[0].lengths().first > 0) return iterations;
  const std::int64_t count =
      regex.max_count == Regex::kUnlimited ? regex.min_count + 1 : regex.max_count;
  return std::min<double>(static_cast<double>(count) * (1 + iterations), Regex::kUnlimited);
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
        .cure("use only characters, classes, groups, | and repetition, with ^ and $ at the ends");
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

  Regex choice(int depth) {
    constexpr int kMaxDepth = 32;
    if (depth > kMaxDepth) throw unsupported("groups that are nested too deeply");
    Regex any{Regex::Kind::choice};
    do {
      Regex& all = any.parts.emplace_back(Regex{Regex::Kind::sequence});
      if (depth == 0 && !take("^")) all.parts.push_back(Regex::any_text());
      bool is_open = depth == 0;
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
        if (depth == 0 && (rest_ == "$" || rest_.starts_with("$|"))) {
          is_open = !take("$");
        } else {
          all.parts.push_back(repeated(atom(depth)));
        }
      }
      if (is_open) all.parts.push_back(Regex::any_text());
    } while (take("|"));
    return any;
  }

  Regex atom(int depth) {
    if (take("(")) {
      if (!take("?:") && rest_.starts_with('?'))
        throw unsupported("a look-around, a name or a flag");
      Regex group = choice(depth + 1);
      if (!take(")")) throw unsupported("an unmatched (");
      return group;
    }
    if (std::string_view("^$*+?{").find(rest_[0]) != std::string_view::npos)
      throw unsupported(fmt::format("a misplaced {}", rest_[0]));
    if (take("."))
      return {Regex::Kind::characters, complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})};
    return {Regex::Kind::characters, take("[") ? character_class() : characters()};
  }

  Regex repeated(Regex part) {
    Regex repeat{.kind = Regex::Kind::repeat, .min_count = 0, .max_count = Regex::kUnlimited};
    if (take("+")) {
      repeat.min_count = 1;
    } else if (take("?")) {
      repeat.max_count = 1;
    } else if (take("{")) {
      repeat.min_count = take_number(10);
      if (!take(",")) {
        repeat.max_count = repeat.min_count;
      } else if (!rest_.starts_with('}')) {
        repeat.max_count = take_number(10);
      }
      if (!take("}") || repeat.max_count < repeat.min_count) throw unsupported("a bad count");
    } else if (!take("*")) {
      return part;
    }
    // A lazy repetition matches the same strings.
    take("?");
    repeat.parts.push_back(std::move(part));
    return repeat;
  }

  Characters character_class() {
    const bool is_negated = take("^");
    Characters all;
    while (!take("]")) {
      Characters some = characters();
      const auto is_single = [](const Characters& c) {
        return c.size() == 1 && c[0].first == c[0].second;
      };
      if (is_single(some) && !rest_.starts_with("-]") && take("-")) {
        const Characters last = characters();
        if (!is_single(last) || last[0].first < some[0].first) throw unsupported("a bad range");
        some[0].second = last[0].first;
      }
      all.insert(all.end(), some.begin(), some.end());
    }
    // Complementing twice sorts the ranges and merges those that overlap.
    return is_negated ? complement(all) : complement(complement(all));
  }

  Characters characters() {
    char32_t code = take_character();
    if (code != '\\') return {{code, code}};
    code = take_character();
    if (code >= 0x80 || std::isalnum(static_cast<int>(code)) == 0) return {{code, code}};

    const int lower = std::tolower(static_cast<int>(code));
    Characters named;
    if (lower == 'd') named = {{'0', '9'}};
    if (lower == 'w') named = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    if (lower == 's') {
      named = {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680},
               {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
               {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
    }
    if (!named.empty()) return static_cast<char32_t>(lower) == code ? named : complement(named);

    const size_t control = std::string_view("tnvfr").find(static_cast<char>(code));
    if (control != std::string_view::npos) {
      code = '\t' + control;
    } else if (code == 'x' || code == 'u') {
      code = take_number(16, code == 'x' ? 2 : 4);
    } else {
      throw unsupported(fmt::format("the escape \\{}", static_cast<char>(code)));
    }
    return {{code, code}};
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

Regex Regex::any_text(std::int64_t min_count, std::int64_t max_count) {
  return {Kind::repeat, {}, {Regex{Kind::characters, {{0, kLastCharacter}}}}, min_count, max_count};
}

std::pair<std::int64_t, std::int64_t> Regex::lengths() const {
  if (kind == Kind::characters) return {1, 1};
  const bool is_choice = kind == Kind::choice;
  std::int64_t shortest = is_choice ? kUnlimited : 0;
  std::int64_t longest = 0;
  for (const Regex& part : parts) {
    const auto [low, high] = part.lengths();
    shortest = is_choice ? std::min(shortest, low) : shortest + low * min_count;
    longest = is_choice ? std::max(longest, high) : longest + high * max_count;
  }
  return {std::min(shortest, kUnlimited), std::min(longest, kUnlimited)};
}

Node Regex::add_to(Grammar& grammar, Node from, Escaping escaping,
                   std::string_view excluded) const {
  if (kind == Kind::sequence) {
    for (const Regex& part : parts) from = part.add_to(grammar, from, escaping, excluded);
    return from;
  }
  const Node to = grammar.new_node();
  if (kind == Kind::characters) {
    add_character(grammar, from, to, without(characters, excluded), escaping);
  } else if (kind == Kind::choice) {
    for (const Regex& part : parts)
      grammar.link(part.add_to(grammar, from, escaping, excluded), to);
  } else {
    const Rule once = grammar.new_rule();
    grammar.link(parts[0].add_to(grammar, once.start, escaping, excluded), once.end());
    for (std::int64_t count = 0; count < (max_count == kUnlimited ? min_count : max_count);
         ++count) {
      if (count >= min_count) grammar.link(from, to);
      from = grammar.call(from, once);
    }
    grammar.link(from, to);
    if (max_count == kUnlimited) grammar.link(grammar.call(to, once), to);
  }
  return to;
}

}  // namespace kbit::grammar
