#include "convert/gguf/pre_tokenizers.h"

#include <string>
#include <vector>

#include "text/tokenizer/formats/gguf_conventions.h"

namespace kbit {
namespace {

constexpr std::string_view kSplittingProbe =
    "It's I'LL don'T we've camelCase HTTPServer x_1 a/b 1234567 3.14 ½ ٣٤٥٦ (word) $5 "
    "end.\nnext!\r\n\n  two   spaces \t\n /\n/ ->...\n\n日本語のテキスト、한국어 हिन्दी e\u0301a "
    "привет 👩‍👧 a1b22 'quoted'  ";

std::vector<std::string> pieces_of_probe(std::span<const text::PreTokenizer> steps) {
  std::vector<std::string> pieces;
  text::pre_tokenize(steps, {kSplittingProbe, true},
                     [&](text::Piece piece) { pieces.emplace_back(piece.text); });
  return pieces;
}

}  // namespace

std::optional<std::string_view> pre_tokenizer_name(const text::Pipeline& pipeline) {
  const std::vector<std::string> wanted = pieces_of_probe(pipeline.pre_tokenizers);
  std::optional<std::string_view> found;
  for (const text::GgufPreTokenizer& known : text::gguf_pre_tokenizers()) {
    std::vector<text::PreTokenizer> steps;
    steps.reserve(known.patterns.size() + 1);
    for (const std::string& pattern : known.patterns) {
      steps.push_back(
          text::split_pre_tokenizer(text::Pattern::regex(pattern), text::Delimiter::isolated));
    }
    steps.push_back(text::byte_level_pre_tokenizer());
    if (pieces_of_probe(steps) != wanted) continue;
    if (known.ignore_merges == pipeline.bpe.options().ignore_merges) return known.names.front();
    if (!found) found = known.names.front();
  }
  return found;
}

}  // namespace kbit
