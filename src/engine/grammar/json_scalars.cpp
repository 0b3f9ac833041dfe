#include "engine/grammar/json_scalars.h"

#include <algorithm>
#include <array>

#include <fmt/core.h>

#include "base/utf8.h"

namespace kbit::grammar {
namespace {

std::string encoded(char32_t code) {
  std::string bytes;
  utf8::append(bytes, code);
  return bytes;
}

}  // namespace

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

Characters intersection(const Characters& first, const Characters& second) {
  Characters outside = complement(first);
  for (const auto& range : complement(second)) outside.push_back(range);
  return complement(std::move(outside));
}

Characters without(Characters characters, std::string_view excluded) {
  for (const char32_t code : excluded) {
    for (const auto& [first, last] : std::exchange(characters, {})) {
      if (first < code) characters.emplace_back(first, std::min<char32_t>(last, code - 1));
      if (last > code) characters.emplace_back(std::max<char32_t>(first, code + 1), last);
    }
  }
  return characters;
}

std::string escape_sequence(char32_t code) {
  constexpr std::string_view kPlain = "'\"\\\b\f\n\r\t";
  const size_t at = kPlain.find(static_cast<char>(code));
  if (at != std::string_view::npos) return {'\\', "'\"\\bfnrt"[at]};
  return fmt::format("\\u{:04x}", static_cast<unsigned>(code));
}

void add_character(Grammar& grammar, Node from, Node to, const Characters& characters,
                   Escaping escaping) {
  // For each kind of escaping, the characters that need no escape. They have no surrogates, and are
  // split where their UTF-8 length changes.
  static const auto kUnescaped = [] {
    const auto with_others = [](Characters ascii) {
      ascii.insert(ascii.end(),
                   {{0x80, 0x7FF}, {0x800, 0xD7FF}, {0xE000, 0xFFFF}, {0x10000, kLastCharacter}});
      return ascii;
    };
    return std::array{with_others({{0, 0x7F}}), with_others(without({{' ', 0x7F}}, "\"\\")),
                      with_others(without({{'\t', '\n'}, {' ', 0x7F}}, "'\\"))};
  }();
  std::vector<std::string> escapes;
  for (const auto& [first, last] : characters) {
    for (const auto& [begin, end] : kUnescaped[static_cast<size_t>(escaping)]) {
      if (std::max(first, begin) > std::min(last, end)) continue;
      grammar.between(from, to, encoded(std::max(first, begin)), encoded(std::min(last, end)));
    }
    if (escaping == Escaping::none) continue;
    for (char32_t code = first; code <= std::min<char32_t>(last, '\\'); ++code) {
      const bool is_quote = code == '"' || (code == '\'' && escaping == Escaping::python);
      if (code < ' ' || is_quote || code == '\\') escapes.push_back(escape_sequence(code));
    }
  }
  grammar.one_of(from, to, escapes);
}

Rule add_whitespace(Grammar& grammar) {
  constexpr int kMaxIndentation = 24;
  std::vector<std::string> kinds{"", " ", "\n"};
  for (int i = 1; i <= kMaxIndentation; ++i) {
    kinds.push_back(fmt::format("\n{: <{}}", "", i));
    if (i <= kMaxIndentation / 4) kinds.push_back(fmt::format("\n{:\t<{}}", "", i));
  }
  const Rule rule = grammar.new_rule();
  grammar.one_of(rule.start, rule.end(), kinds);
  for (Node node = rule.end() + 1; node < grammar.size(); ++node) grammar.mark(node, marks::kBlank);
  return rule;
}

}  // namespace kbit::grammar
