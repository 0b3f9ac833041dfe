#include "model/families/tokenizer_classes.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/formats/tokenizer_files.h"

namespace kbit {
namespace {

text::Dialect llama_dialect(const Config& settings, const Repository& /*repository*/) {
  text::Dialect dialect = sentencepiece_dialect(settings);
  if (!settings.get<bool>("legacy").value_or(true)) dialect.prefixed = text::Prefixed::first;
  if (settings.get<bool>("add_prefix_space") == false) dialect.prefixed = text::Prefixed::none;
  return dialect;
}

text::Dialect gemma_dialect(const Config& settings, const Repository& /*repository*/) {
  text::Dialect dialect = sentencepiece_dialect(settings);
  dialect.named_tokens = {{"bos_token", "<bos>"},
                          {"eos_token", "<eos>"},
                          {"unk_token", "<unk>"},
                          {"pad_token", "<pad>"}};
  return dialect;
}

text::Dialect gpt2_dialect(const Config& settings, const Repository& /*repository*/) {
  const std::string end = "<|endoftext|>";
  return {
      .format = text::Dialect::Format::vocab_and_merges,
      .split_pattern = std::string(text::kByteLevelPattern),
      .prefixed = settings.flag("add_prefix_space") ? text::Prefixed::all : text::Prefixed::none,
      .named_tokens = {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}},
      .add_bos_token = settings.flag("add_bos_token"),
      .add_eos_token = settings.flag("add_eos_token")};
}

text::Dialect qwen2_dialect(const Config& settings, const Repository& repository) {
  text::Dialect dialect = gpt2_dialect(settings, repository);
  if (dialect.prefixed != text::Prefixed::none) {
    throw settings.bad_value("add_prefix_space", "false");
  }
  dialect.split_pattern = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
                          R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  dialect.normal_form = text::NormalForm::nfc;
  dialect.named_tokens["pad_token"] = dialect.named_tokens.extract("bos_token").mapped();
  return dialect;
}

struct TokenizerClass {
  std::vector<std::string_view> names;
  /// The model types that imply this class when no config names one.
  std::vector<std::string_view> model_types;
  text::Dialect (*describe)(const Config& settings, const Repository& repository);
  /// The class is the checkpoint's own code, which reads tokenizer.model even beside a
  /// tokenizer.json.
  bool remote = false;
};

const std::array<TokenizerClass, 6>& tokenizer_classes() {
  static const std::array<TokenizerClass, 6> kClasses{{
      {{"LlamaTokenizer", "LLaMATokenizer"},
       {"llama", "mistral", "mixtral", "phi3"},
       llama_dialect},
      {{"GemmaTokenizer"}, {"gemma2", "gemma3", "gemma3_text"}, gemma_dialect},
      {{"GPT2Tokenizer"}, {"gpt2"}, gpt2_dialect},
      {{"Qwen2Tokenizer"}, {"qwen2", "qwen3", "qwen3_moe"}, qwen2_dialect},
      {{"BaichuanTokenizer", "BaiChuanTokenizer"}, {"baichuan"}, baichuan_dialect, true},
      {{"ChatGLMTokenizer", "ChatGLM4Tokenizer"}, {"chatglm"}, chatglm_dialect, true},
  }};
  return kClasses;
}

/// The name of the tokenizer's class, or else the model's type, or else nothing.
std::string class_or_model_type(const Config& settings, const Repository& repository) {
  std::optional<std::string> name = settings.get<std::string>("tokenizer_class");
  if (!name) {
    const Config model = config_or_empty(repository, "config.json");
    name = model.get<std::string>(model.has("tokenizer_class") ? "tokenizer_class" : "model_type");
  }
  const std::string found = name.value_or("");
  return found.ends_with("TokenizerFast") ? found.substr(0, found.rfind("Fast")) : found;
}

}  // namespace

Config config_or_empty(const Repository& repository, const std::string& file) {
  const std::optional<fs::path> path = repository.find(file);
  return path ? Config::read(*path) : Config(Json::object(), file);
}

text::Dialect sentencepiece_dialect(const Config& settings) {
  return {.format = text::Dialect::Format::sentencepiece,
          .prefixed = text::Prefixed::all,
          .named_tokens = {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}},
          .add_bos_token = settings.get<bool>("add_bos_token").value_or(true),
          .add_eos_token = settings.flag("add_eos_token")};
}

text::Dialect dialect_of(const Repository& repository) {
  const bool has_json = repository.has("tokenizer.json");
  if (has_json ? !repository.has("tokenizer.model") : !text::has_tokenizer(repository)) return {};

  const Config settings = config_or_empty(repository, "tokenizer_config.json");
  const std::string name = class_or_model_type(settings, repository);
  std::vector<std::string_view> known;
  for (const auto& [names, model_types, describe, remote] : tokenizer_classes()) {
    if (std::ranges::count(names, name) + std::ranges::count(model_types, name) > 0) {
      return remote || !has_json ? describe(settings, repository) : text::Dialect();
    }
    known.push_back(names.front());
  }
  if (has_json) return {};
  throw error("{} has no tokenizer.json, and {}", repository.name(),
              name.empty() ? "no config names its tokenizer's class"
                           : fmt::format("kbit does not know the tokenizer of {}", name))
      .cure("add that file, or set tokenizer_class in tokenizer_config.json to one of {}",
            fmt::join(known, ", "));
}

}  // namespace kbit
