#include "engine/grammar/json_scalars.h"

#include <algorithm>
#include <array>
#include <cmath>

#include <fmt/core.h>

#include "base/utf8.h"

namespace kbit::grammar {
namespace {

std::string encoded(char32_t code) {
  std::string bytes;
  utf8::append(bytes, code);
  return bytes;
}

/// Returns the node after `min_count` to `max_count` digits.
Node add_digits(Grammar& grammar, Node from, int min_count, int max_count) {
  const Node to = grammar.new_node();
  for (int count = 0; count < max_count; ++count) {
    if (count >= min_count) grammar.link(from, to);
    const Node next = grammar.new_node();
    grammar.bytes(from, next, '0', '9');
    from = next;
  }
  grammar.link(from, to);
  return to;
}

void add_any_number(Grammar& grammar, Node from, Node to) {
  const Node sign = grammar.new_node();
  grammar.one_of(from, sign, std::array<std::string, 2>{"", "-"});
  const Node whole = grammar.literal(sign, "0");
  const Node leading = grammar.new_node();
  grammar.bytes(sign, leading, '1', '9');
  grammar.link(add_digits(grammar, leading, 0, 17), whole);
  const Node fraction = add_digits(grammar, grammar.literal(whole, "."), 1, 17);
  grammar.link(whole, fraction);
  const Node exponent = grammar.new_node();
  grammar.one_of(fraction, exponent, std::array<std::string, 6>{"e", "e-", "e+", "E", "E-", "E+"});
  grammar.link(add_digits(grammar, exponent, 1, 2), to);
  grammar.link(fraction, to);
}

/// Matches the integers from `low` to `high`, with a point before their last `decimals` digits.
void add_magnitudes(Grammar& grammar, Node from, Node to, std::int64_t low, std::int64_t high,
                    int decimals) {
  std::int64_t unit = 1;
  for (int i = 0; i < decimals; ++i) unit *= 10;
  const auto written = [&](std::int64_t count) {
    return decimals == 0 ? fmt::format("{}", count)
                         : fmt::format("{}.{:0{}}", count / unit, count % unit, decimals);
  };
  std::int64_t longer = 10 * unit;
  while (low <= high) {
    while (longer <= low) longer *= 10;
    const std::int64_t last = std::min(high, longer - 1);
    grammar.between(from, to, written(low), written(last), '0', '9');
    low = last + 1;
  }
}

/// The smallest count of units of 10^-decimals, within ±`limit`, that a JSON parser reads as
/// satisfying the lower `bound`.
std::int64_t first_count_above(Interval::Bound bound, int decimals, std::int64_t limit) {
  const double unit = std::pow(10.0, decimals);
  const long double reach = limit;
  auto count = static_cast<std::int64_t>(std::clamp(std::floor(bound.value * unit), -reach, reach));
  for (; count <= limit; ++count) {
    const long double value =
        decimals == 0 ? static_cast<long double>(count) : static_cast<double>(count) / unit;
    if (bound.is_excluded ? value > bound.value : value >= bound.value) break;
  }
  return count;
}

}  // namespace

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
      grammar.between(from, to, encoded(std::max(first, begin)), encoded(std::min(last, end)), 0x80,
                      0xBF);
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
  return rule;
}

void add_number(Grammar& grammar, Node from, Node to, const Interval& interval, bool is_integer) {
  if (!is_integer && std::isinf(interval.low.value) && std::isinf(interval.high.value))
    return add_any_number(grammar, from, to);
  constexpr int kMaxDecimals = 9;
  const Node minus = grammar.literal(from, "-");
  for (int decimals = 0; decimals <= (is_integer ? 0 : kMaxDecimals); ++decimals) {
    // A double holds 15 digits exactly, and a 64-bit integer 18.
    const std::int64_t limit = decimals == 0 ? 999'999'999'999'999'999 : 999'999'999'999'999;
    const std::int64_t low = first_count_above(interval.low, decimals, limit);
    const std::int64_t high =
        -first_count_above({-interval.high.value, interval.high.is_excluded}, decimals, limit);
    add_magnitudes(grammar, from, to, std::max<std::int64_t>(low, 0), high, decimals);
    add_magnitudes(grammar, minus, to, std::max<std::int64_t>(-high, 1), -low, decimals);
  }
}

}  // namespace kbit::grammar
