#include "convert/gguf/pre_tokenizers.h"

#include <string>
#include <vector>

#include <fmt/format.h>

#include "base/strings.h"
#include "text/tokenizer/byte_level.h"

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

struct NamedSplitting {
  std::string_view name;
  /// Regular expressions, which are applied in order.
  std::vector<std::string> patterns;
};

std::vector<NamedSplitting> named_splittings(bool ignores_merges) {
  const std::string gpt2(text::kByteLevelPattern);
  const std::string_view ending = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string_view lead = R"([^\r\n\p{L}\p{N}]?)";
  const auto with_rest = [](std::string_view words, int digits, std::string_view after_signs) {
    return fmt::format(
        R"({}|\p{{N}}{{1,{}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{}]*|\s*[\r\n]+|\s+(?!\S)|\s+)", words,
        digits, after_signs);
  };
  const std::string words = fmt::format(R"({}|{}\p{{L}}+)", ending, lead);
  const auto words_by_case = [&](std::string_view after) {
    return fmt::format("{0}{1}*{2}+{3}|{0}{1}+{2}*{3}", lead, R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])",
                       R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", after);
  };
  const std::string words_with_marks =
      replace_all(replace_all(with_rest(words, 1, ""), R"(\p{L}+)", R"([\p{L}\p{M}]+)"),
                  R"([^\s\p{L})", R"([^\s\p{L}\p{M})");
  const std::string deepseek_words =
      R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*)"
      R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  return {{"gpt-2", {gpt2}},
          {"smollm", {R"(\p{N})", gpt2}},
          {"qwen2", {with_rest(words, 1, "")}},
          {ignores_merges ? "llama-bpe" : "dbrx", {with_rest(words, 3, "")}},
          {"gpt-4o", {with_rest(words_by_case(fmt::format("{}?", ending)), 3, "/")}},
          {"tekken", {with_rest(words_by_case(""), 1, "/")}},
          {"qwen35", {words_with_marks}},
          {"deepseek-v3", {R"(\p{N}{1,3})", "[一-龥぀-ゟ゠-ヿ]+", deepseek_words}}};
}

}  // namespace

std::optional<std::string_view> pre_tokenizer_name(const text::Pipeline& pipeline) {
  const std::vector<std::string> wanted = pieces_of_probe(pipeline.pre_tokenizers);
  for (const auto& [name, patterns] : named_splittings(pipeline.bpe.options().ignore_merges)) {
    std::vector<text::PreTokenizer> steps;
    steps.reserve(patterns.size() + 1);
    for (const std::string& pattern : patterns) {
      steps.push_back(
          text::split_pre_tokenizer(text::Pattern::regex(pattern), text::Delimiter::isolated));
    }
    steps.push_back(text::byte_level_pre_tokenizer());
    if (pieces_of_probe(steps) == wanted) return name;
  }
  return {};
}

}  // namespace kbit
