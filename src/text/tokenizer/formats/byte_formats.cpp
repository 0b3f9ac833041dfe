#include "text/tokenizer/formats/byte_formats.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/strings.h"
#include "text/tokenizer/byte_level.h"

namespace kbit::text {
namespace {

/// Calls `read` with the two words of each line that is not blank. If that returns false, the error
/// says that the line is not `expected`.
template <class Read>
void read_word_pairs(std::string_view content, std::string_view expected, const Read& read) {
  for (size_t number = 1; !content.empty(); ++number) {
    const size_t length = std::min(content.find('\n'), content.size() - 1) + 1;
    const std::string_view line = trim(content.substr(0, length));
    content.remove_prefix(length);
    if (line.empty() || (number == 1 && line.starts_with("#version"))) continue;
    const size_t space = line.find(' ');
    if (space == std::string_view::npos || !read(line.substr(0, space), line.substr(space + 1))) {
      throw error("line {} is not {}", number, expected)
          .cure("fetch the file again, or check tokenizer_class in tokenizer_config.json");
    }
  }
}

}  // namespace

std::optional<std::string> decode_base64(std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  unsigned bits = 0;
  int count = 0;
  for (const char digit : text.substr(0, text.find_last_not_of('=') + 1)) {
    const size_t value = kDigits.find(digit);
    if (value == std::string_view::npos) return {};
    bits = bits << 6 | static_cast<unsigned>(value);
    count += 6;
    if (count < 8) continue;
    count -= 8;
    bytes += static_cast<char>(bits >> count);
  }
  return bytes;
}

Bpe tiktoken_bpe(Vocabulary vocabulary) {
  for (int byte = 0; byte < 256; ++byte) {
    if (vocabulary.id_of(to_byte_level(std::string(1, static_cast<char>(byte))))) continue;
    throw error("the byte 0x{:02X} has no token", byte).cure("fetch the file again");
  }
  const std::vector<Bpe::Merge> merges = all_merges(vocabulary);
  return {std::move(vocabulary), merges, {.ignore_merges = true}};
}

Bpe read_tiktoken(std::string_view content) {
  Vocabulary vocabulary(std::ranges::count(content, '\n') + 1);
  const auto add = [&](std::string_view token, std::string_view rank) {
    const std::string bytes = decode_base64(token).value_or("");
    const TokenId id = to_number<TokenId>(rank).value_or(-1);
    return id >= 0 && id <= Vocabulary::kMaxId && !bytes.empty() &&
           vocabulary.add(to_byte_level(bytes), id);
  };
  read_word_pairs(content, "a new token in base64 and a new rank", add);
  return tiktoken_bpe(std::move(vocabulary));
}

Bpe read_merges_txt(std::string_view content, Vocabulary vocabulary) {
  std::vector<Bpe::Merge> merges;
  const auto add = [&](std::string_view left, std::string_view right) {
    const auto id_of = [&](std::string_view token) { return vocabulary.id_of(token).value_or(-1); };
    const Bpe::Merge merge{id_of(left), id_of(right), id_of(std::string(left).append(right)),
                           static_cast<std::int32_t>(merges.size())};
    merges.push_back(merge);
    return merge.left >= 0 && merge.right >= 0 && merge.joined >= 0;
  };
  read_word_pairs(content, "two tokens of vocab.json that make a third", add);
  return {std::move(vocabulary), merges, {}};
}

Pipeline byte_level_pipeline(Bpe bpe, std::string_view split_pattern,
                             PrependScheme prepend_scheme) {
  return {
      .pre_tokenizers = {prefix_pre_tokenizer(" ", prepend_scheme),
                         split_pre_tokenizer(Pattern::regex(split_pattern), Delimiter::isolated),
                         byte_level_pre_tokenizer()},
      .bpe = std::move(bpe),
      .detokenizer_rules = {.byte_level = true}};
}

}  // namespace kbit::text
