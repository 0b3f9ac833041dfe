#include "text/jinja/values/unicode.h"

#include <algorithm>
#include <array>
#include <utility>

#include <utf8proc.h>

namespace kbit::jinja {
namespace {

enum class Case : std::uint8_t { lower, upper, title, folded };

constexpr char32_t kCapitalSigma = 0x3A3;
constexpr char32_t kDottedCapitalI = 0x130;

utf8proc_category_t category_of(char32_t code) {
  return utf8proc_category(static_cast<utf8proc_int32_t>(code));
}

char32_t map_code(utf8proc_int32_t (*mapping)(utf8proc_int32_t), char32_t code) {
  return static_cast<char32_t>(mapping(static_cast<utf8proc_int32_t>(code)));
}

bool is_titled(char32_t code) {
  return category_of(code) == UTF8PROC_CATEGORY_LT;
}

bool is_small(char32_t code) {
  return category_of(code) == UTF8PROC_CATEGORY_LL ||
         (!is_titled(code) && map_code(utf8proc_toupper, code) != code);
}

bool is_capital(char32_t code) {
  return category_of(code) == UTF8PROC_CATEGORY_LU ||
         (!is_titled(code) && map_code(utf8proc_tolower, code) != code);
}

bool is_cased(char32_t code) {
  return is_small(code) || is_capital(code) || is_titled(code);
}

bool is_case_ignorable(char32_t code) {
  const utf8proc_category_t category = category_of(code);
  return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
         category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
         category == UTF8PROC_CATEGORY_SK ||
         std::u32string_view(U"'.:·‘’").find(code) != std::u32string_view::npos;
}

/// Whether a cased letter comes before `character`, and none after it.
bool ends_word(std::string_view text, const Character& character) {
  Character before = character;
  do {
    if (before.begin == 0) return false;
    before = character_before(text, before.begin);
  } while (is_case_ignorable(before.code));
  if (!is_cased(before.code)) return false;

  Character after = character;
  do {
    if (after.end == text.size()) return true;
    after = character_at(text, after.end);
  } while (is_case_ignorable(after.code));
  return !is_cased(after.code);
}

std::u32string folding_of(char32_t code) {
  std::array<utf8proc_int32_t, 4> codes{};
  const utf8proc_ssize_t count = utf8proc_decompose_char(
      static_cast<utf8proc_int32_t>(code), codes.data(), codes.size(), UTF8PROC_CASEFOLD, nullptr);
  return {codes.begin(), codes.begin() + count};
}

/// utf8proc maps one character to one. Those that grow in capitals (ß, ﬁ) grow in folding too.
std::string raise_case(char32_t code, Case target) {
  const auto mapping = target == Case::title ? utf8proc_totitle : utf8proc_toupper;
  const char32_t simple = map_code(mapping, code);
  const std::u32string parts = folding_of(code);
  if (parts.size() == 1 || is_capital(code) || (target == Case::title && is_titled(simple))) {
    return encode(simple);
  }
  std::string bytes;
  bool raise = true;
  for (const char32_t part : parts) {
    bytes += encode(raise ? map_code(mapping, part) : part);
    if (target == Case::title && is_cased(part)) raise = false;
  }
  return bytes;
}

std::string in_case(std::string_view text, const Character& character, Case target) {
  if (target == Case::folded) {
    std::string bytes;
    for (const char32_t part : folding_of(character.code)) bytes += encode(part);
    return bytes;
  }
  if (target != Case::lower) return raise_case(character.code, target);
  if (character.code == kDottedCapitalI) return "i\u0307";
  if (character.code == kCapitalSigma && ends_word(text, character)) return "ς";
  return encode(map_code(utf8proc_tolower, character.code));
}

/// Puts each character in the case that `choose` gives for it.
template <class Choose>
Text change_case(const Text& text, const Choose& choose) {
  Text changed;
  changed.append_rewritten(text, [&](const Character& character) -> std::optional<std::string> {
    const Case target = choose(character);
    if (!is_cased(character.code)) return std::nullopt;
    return in_case(text.view(), character, target);
  });
  return changed;
}

bool is_all_in_case(std::string_view text, bool (*is_wanted)(char32_t)) {
  bool found = false;
  for (size_t offset = 0; offset < text.size();) {
    const Character character = character_at(text, offset);
    offset = character.end;
    if (!is_cased(character.code)) continue;
    if (!is_wanted(character.code)) return false;
    found = true;
  }
  return found;
}

}  // namespace

bool is_space(char32_t code) {
  return code == '\t' || code == 0x1F || is_line_break(code) ||
         category_of(code) == UTF8PROC_CATEGORY_ZS;
}

bool is_line_break(char32_t code) {
  return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
         code == 0x2028 || code == 0x2029;
}

bool is_letter(char32_t code) {
  const utf8proc_category_t category = category_of(code);
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
}

bool is_decimal(char32_t code) {
  return category_of(code) == UTF8PROC_CATEGORY_ND;
}

bool is_digit(char32_t code) {
  // Raised, lowered and circled digits count too.
  return is_decimal(code) || std::u32string_view(U"⁰¹²³⁴⁵⁶⁷⁸⁹₀₁₂₃₄₅₆₇₈₉⓪①②③④⑤⑥⑦⑧⑨").find(code) !=
                                 std::u32string_view::npos;
}

bool is_numeric(char32_t code) {
  const utf8proc_category_t category = category_of(code);
  return category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO;
}

bool is_alphanumeric(char32_t code) {
  return is_letter(code) || is_numeric(code);
}

bool is_printable(char32_t code) {
  const utf8proc_category_t category = category_of(code);
  return code == ' ' || (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_SO);
}

bool is_scalar_value(char32_t code) {
  return code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
}

bool is_lower_case(std::string_view text) {
  return is_all_in_case(text, is_small);
}

bool is_upper_case(std::string_view text) {
  return is_all_in_case(text, is_capital);
}

Text to_lower(const Text& text) {
  return change_case(text, [](const Character&) { return Case::lower; });
}

Text to_upper(const Text& text) {
  return change_case(text, [](const Character&) { return Case::upper; });
}

Text fold_case(const Text& text) {
  return change_case(text, [](const Character&) { return Case::folded; });
}

Text swap_case(const Text& text) {
  return change_case(text, [](const Character& character) {
    if (is_titled(character.code)) return Case::title;
    return is_small(character.code) ? Case::upper : Case::lower;
  });
}

Text capitalize(const Text& text) {
  return change_case(text, [](const Character& character) {
    return character.begin == 0 ? Case::title : Case::lower;
  });
}

Text to_title(const Text& text) {
  bool in_word = false;
  return change_case(text, [&](const Character& character) {
    return std::exchange(in_word, is_cased(character.code)) ? Case::lower : Case::title;
  });
}

}  // namespace kbit::jinja
