#include "text/tokenizer/formats/gguf_conventions.h"

#include <fmt/format.h>

#include "base/strings.h"
#include "text/tokenizer/byte_level.h"

namespace kbit::text {
namespace {

std::vector<GgufPreTokenizer> list_pre_tokenizers() {
  const std::string gpt2(kByteLevelPattern);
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
  const std::string qwen2 = with_rest(words, 1, "");
  const std::string llama3 = with_rest(words, 3, "");
  const std::string qwen35 = replace_all(replace_all(qwen2, R"(\p{L}+)", R"([\p{L}\p{M}]+)"),
                                         R"([^\s\p{L})", R"([^\s\p{L}\p{M})");
  const std::string deepseek_words =
      R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*)"
      R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const std::string asian_words = R"([\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+)";
  // DeepSeek's list of the letters that have a case leaves out these blocks.
  const std::string cased_words =
      R"(\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8F})"
      R"(\x{2D00}-\x{2D2F}\x{A790}-\x{A7FF}\x{AB30}-\x{AB6F}\x{10500}-\x{10BFF})"
      R"(\x{10D00}-\x{10DFF}\x{16E40}-\x{1DFFF}]]+)";
  return {
      {{"gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "exaone4", "jais", "trillion",
        "granite-docling"},
       {gpt2}},
      {.names = {"mpt", "olmo"}, .patterns = {gpt2}, .has_nfc = true},
      {{"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b",
        "mellum2"},
       {R"(\p{N})", gpt2}},
      {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {qwen2}, .has_nfc = true},
      {{"stablelm2", "hunyuan", "solar-open", "megrez", "kormo", "grok-2"}, {qwen2}},
      {.names = {"qwen35"}, .patterns = {qwen35}, .has_nfc = true},
      {.names = {"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"},
       .patterns = {llama3},
       .ignore_merges = true,
       .adds_bos = true},
      {.names = {"glm4", "glm5"}, .patterns = {llama3}, .ignore_merges = true},
      {{"dbrx", "smaug-bpe", "chatglm-bpe"}, {llama3}},
      {{"gpt-4o", "llama4", "kanana2", "minimax-m2"},
       {with_rest(words_by_case(fmt::format("{}?", ending)), 3, "/")}},
      {.names = {"tekken", "pixtral"},
       .patterns = {with_rest(words_by_case(""), 1, "/")},
       .ignore_merges = true,
       .adds_bos = true},
      {{"deepseek-v3", "hunyuan-dense", "joyai-llm"},
       {R"(\p{N}{1,3})", "[一-龥぀-ゟ゠-ヿ]+", deepseek_words}},
      {{"deepseek-coder"}, {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", asian_words, R"(\p{N})"}},
      {{"deepseek-llm"},
       {R"([\r\n])", cased_words, R"(\s?[!-/:-~！-／：-～‘-‟\x{3000}-。]+)", R"(\s+$)", asian_words,
        R"(\p{N}+)"}},
  };
}

}  // namespace

std::span<const GgufPreTokenizer> gguf_pre_tokenizers() {
  static const std::vector<GgufPreTokenizer> kAll = list_pre_tokenizers();
  return kAll;
}

}  // namespace kbit::text
