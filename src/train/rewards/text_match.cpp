#include "train/rewards/text_match.h"

#include <algorithm>
#include <cstdint>
#include <iterator>

#include <fmt/core.h>

#include "base/strings.h"
#include "base/utf8.h"
#include "text/tokenizer/pattern.h"
#include "text/tokenizer/unicode.h"

namespace kbit::train {

std::string as_valid_utf8(std::string_view text) {
  std::string valid;
  while (!text.empty()) {
    const utf8::Character character = utf8::first(text);
    utf8::append(valid, character.code);
    text.remove_prefix(character.length);
  }
  return valid;
}

std::string_view final_answer(std::string_view completion) {
  constexpr std::string_view kCloser = "</think>";
  const size_t at = completion.rfind(kCloser);
  return trim(at == std::string_view::npos ? completion : completion.substr(at + kCloser.size()));
}

std::vector<std::string> normalized_words(std::string_view text) {
  constexpr std::string_view kPunctuation = R"(!"#$%&'()*+,-./:;<=>?@[\]^_`{|}~)";
  static const text::Pattern kArticle = text::Pattern::regex(R"(\b(?:a|an|the)\b)");
  static const text::Pattern kWord = text::Pattern::regex(R"(\S+)");
  std::string plain = text::to_lower_case(text);
  std::erase_if(plain, [&](char c) { return kPunctuation.find(c) != std::string_view::npos; });
  std::string spaced = plain;
  kArticle.find_all(plain, [&](text::ByteRange match) {
    spaced.replace(match.begin, match.size(), match.size(), ' ');
  });
  std::vector<std::string> words;
  kWord.find_all(spaced, [&](text::ByteRange match) {
    words.push_back(spaced.substr(match.begin, match.size()));
  });
  return words;
}

double word_f1(std::string_view answer, std::string_view reference) {
  std::vector<std::string> given = normalized_words(answer);
  std::vector<std::string> expected = normalized_words(reference);
  if (given.empty() && expected.empty()) return 1;
  std::ranges::sort(given);
  std::ranges::sort(expected);
  std::vector<std::string> common;
  std::ranges::set_intersection(given, expected, std::back_inserter(common));
  return 2 * static_cast<double>(common.size()) /
         static_cast<double>(given.size() + expected.size());
}

std::optional<std::string> last_number(std::string_view text) {
  // The parts are the sign, the whole digits with any thousands separators, the fraction or else a
  // fraction alone, and the exponent. A currency sign may stand between the sign and the digits.
  static const text::Pattern kNumber = text::Pattern::regex(
      R"((?:(?<![0-9A-Za-z])[-\x{2212}]\$?)?)"
      R"((?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![0-9A-Za-z.])\.[0-9]+))"
      R"((?:[eE][-+]?[0-9]{1,3}(?![0-9]))?)");
  std::string_view number;
  kNumber.find_all(text,
                   [&](text::ByteRange match) { number = text.substr(match.begin, match.size()); });
  if (number.empty()) return {};

  const bool is_negative = number.find_first_of("0123456789.") != 0;
  std::int64_t exponent = 0;
  if (const size_t at = number.find_first_of("eE"); at != std::string_view::npos) {
    exponent = std::stoi(std::string(number.substr(at + 1)));
    number = number.substr(0, at);
  }
  if (const size_t at = number.find('.'); at != std::string_view::npos)
    exponent -= static_cast<std::int64_t>(number.size() - at - 1);
  std::string digits(number);
  std::erase_if(digits, [](char c) { return c < '0' || c > '9'; });
  digits.erase(0, digits.find_first_not_of('0'));
  if (digits.empty()) return "0";
  for (; digits.back() == '0'; ++exponent) digits.pop_back();
  return fmt::format("{}{}e{}", is_negative ? "-" : "", digits, exponent);
}

}  // namespace kbit::train
