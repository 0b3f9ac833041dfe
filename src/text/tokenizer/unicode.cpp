#include "text/tokenizer/unicode.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include <utf8proc.h>

#include "base/error.h"
#include "base/utf8.h"
#include "text/tokenizer/unicode_versions.h"

namespace kbit::text {
namespace {

/// Returns the entry of a sorted table whose range holds `code`, or null.
template <class Range>
const Range* find_code(std::span<const Range> table, char32_t code) {
  if (code < table.front().first) return nullptr;
  const auto found = std::ranges::lower_bound(table, code, {}, &Range::last);
  return found != table.end() && found->first <= code ? &*found : nullptr;
}

utf8proc_category_t category_of(char32_t code) {
  const auto* newer = find_code<NewerCharacters>(kNewerCharacters, code);
  return utf8proc_category(static_cast<utf8proc_int32_t>(newer != nullptr ? newer->like : code));
}

int combining_class(utf8proc_int32_t code) {
  return utf8proc_get_property(code)->combining_class;
}

/// Orders the marks of decomposed characters, composes them if asked, and moves them to `text`.
/// utf8proc's own ordering takes quadratic time on a long run of marks.
void flush_decomposed(std::vector<utf8proc_int32_t>& codes, bool compose, std::string& text) {
  const auto is_starter = [](utf8proc_int32_t code) { return combining_class(code) == 0; };
  for (auto marks = codes.begin(); marks != codes.end();) {
    marks = std::find_if_not(marks, codes.end(), is_starter);
    const auto end = std::find_if(marks, codes.end(), is_starter);
    if (end - marks > 1) std::ranges::stable_sort(marks, end, {}, combining_class);
    marks = end;
  }
  if (compose) {
    const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  }
  for (const utf8proc_int32_t code : codes) utf8::append(text, code);
  codes.clear();
}

}  // namespace

bool is_number(char32_t code) {
  if (code < 0x80) return code >= '0' && code <= '9';
  const utf8proc_category_t category = category_of(code);
  return (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO) ||
         find_code<CodeRange>(kNewestNumbers, code) != nullptr;
}

bool is_white_space(char32_t code) {
  const utf8proc_category_t category = category_of(code);
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool is_word_character(char32_t code) {
  // The joiners, and the letters in circles and squares.
  static constexpr std::array<CodeRange, 5> kOthers{{{0x200C, 0x200D},
                                                     {0x24B6, 0x24E9},
                                                     {0x1F130, 0x1F149},
                                                     {0x1F150, 0x1F169},
                                                     {0x1F170, 0x1F189}}};
  const utf8proc_category_t category = category_of(code);
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
         category == UTF8PROC_CATEGORY_PC || find_code<CodeRange>(kOthers, code) != nullptr;
}

std::string to_lower_case(std::string_view text) {
  std::string lower;
  while (!text.empty()) {
    const utf8::Character character = utf8::first(text);
    utf8::append(lower, utf8proc_tolower(static_cast<utf8proc_int32_t>(character.code)));
    text.remove_prefix(character.length);
  }
  return lower;
}

std::string to_normal_form(std::string_view text, NormalForm form) {
  const bool compose = form == NormalForm::nfc || form == NormalForm::nfkc;
  const bool compatible = form == NormalForm::nfkc || form == NormalForm::nfkd;
  const auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0));
  std::string normal;
  std::vector<utf8proc_int32_t> codes;
  while (!text.empty()) {
    const utf8::Character character = utf8::first(text);
    text.remove_prefix(character.length);
    if (find_code<CodeRange>(kNeverNormalized, character.code) != nullptr) {
      flush_decomposed(codes, compose, normal);
      utf8::append(normal, character.code);
      continue;
    }
    std::array<utf8proc_int32_t, 18> parts;  // The longest decomposition, that of U+FDFA.
    const utf8proc_ssize_t count =
        utf8proc_decompose_char(static_cast<utf8proc_int32_t>(character.code), parts.data(),
                                parts.size(), options, nullptr);
    KBIT_CHECK(count >= 0 && count <= std::ssize(parts));
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  flush_decomposed(codes, compose, normal);
  return normal;
}

std::optional<std::string> with_older_characters(std::string_view text) {
  std::optional<std::string> copy;
  for (size_t at = 0; at < text.size(); ++at) {
    // Only characters of three and four bytes are in the table.
    if (static_cast<unsigned char>(text[at]) < 0xE0) continue;
    const char32_t code = utf8::first(text.substr(at)).code;
    const auto* newer = find_code<NewerCharacters>(kNewerCharacters, code);
    if (newer == nullptr) continue;
    if (!copy) copy = text;
    std::string older;
    utf8::append(older, newer->like);
    std::ranges::copy(older, copy->data() + at);
  }
  return copy;
}

}  // namespace kbit::text
