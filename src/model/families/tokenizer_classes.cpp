#include "model/families/tokenizer_classes.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <vector>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/formats/tokenizer_files.h"

namespace kbit {
namespace {

text::TokenizerClass llama_tokenizer_class(const Config& settings,
                                           const Repository& /*repository*/) {
  text::TokenizerClass tokenizer_class = sentencepiece_tokenizer_class(settings);
  if (!settings.get<bool>("legacy").value_or(true))
    tokenizer_class.prepend_scheme = text::PrependScheme::first;
  if (settings.get<bool>("add_prefix_space") == false)
    tokenizer_class.prepend_scheme = text::PrependScheme::none;
  return tokenizer_class;
}

text::TokenizerClass gemma_tokenizer_class(const Config& settings,
                                           const Repository& /*repository*/) {
  text::TokenizerClass tokenizer_class = sentencepiece_tokenizer_class(settings);
  tokenizer_class.named_tokens = {{"bos_token", "<bos>"},
                                  {"eos_token", "<eos>"},
                                  {"unk_token", "<unk>"},
                                  {"pad_token", "<pad>"}};
  return tokenizer_class;
}

text::TokenizerClass gpt2_tokenizer_class(const Config& settings,
                                          const Repository& /*repository*/) {
  const std::string end = "<|endoftext|>";
  return {.format = text::TokenizerClass::Format::vocab_and_merges,
          .split_pattern = std::string(text::kByteLevelPattern),
          .prepend_scheme = settings.flag("add_prefix_space") ? text::PrependScheme::all
                                                              : text::PrependScheme::none,
          .named_tokens = {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}},
          .add_bos_token = settings.flag("add_bos_token"),
          .add_eos_token = settings.flag("add_eos_token")};
}

text::TokenizerClass qwen2_tokenizer_class(const Config& settings, const Repository& repository) {
  text::TokenizerClass tokenizer_class = gpt2_tokenizer_class(settings, repository);
  if (tokenizer_class.prepend_scheme != text::PrependScheme::none) {
    throw settings.bad_value("add_prefix_space", "false");
  }
  tokenizer_class.split_pattern = R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
                                  R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  tokenizer_class.normal_form = text::NormalForm::nfc;
  tokenizer_class.named_tokens["pad_token"] =
      tokenizer_class.named_tokens.extract("bos_token").mapped();
  return tokenizer_class;
}

/// Qwen2's class, except that combining marks count as letters.
text::TokenizerClass qwen3_5_tokenizer_class(const Config& settings, const Repository& repository) {
  text::TokenizerClass tokenizer_class = qwen2_tokenizer_class(settings, repository);
  tokenizer_class.split_pattern =
      R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|)"
      R"( ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  return tokenizer_class;
}

text::TokenizerClass tekken_tokenizer_class(const Config& settings) {
  return {.format = text::TokenizerClass::Format::tekken,
          .named_tokens = {{"bos_token", "<s>"}, {"eos_token", "</s>"}},
          .add_bos_token = settings.get<bool>("add_bos_token").value_or(true),
          .add_eos_token = settings.flag("add_eos_token")};
}

struct KnownTokenizerClass {
  std::vector<std::string_view> names;
  /// The model types that imply this class when no config names one.
  std::vector<std::string_view> model_types;
  text::TokenizerClass (*describe)(const Config& settings, const Repository& repository);
  /// The class is the checkpoint's own code, which reads tokenizer.model even beside a
  /// tokenizer.json.
  bool remote = false;
};

const std::vector<KnownTokenizerClass>& tokenizer_classes() {
  static const std::vector<KnownTokenizerClass> kClasses{
      {{"LlamaTokenizer", "LLaMATokenizer"},
       {"llama", "mistral", "mixtral", "phi3"},
       llama_tokenizer_class},
      {{"GemmaTokenizer"},
       {"gemma2", "gemma3", "gemma3_text", "gemma4", "gemma4_text", "gemma4_unified",
        "gemma4_unified_text"},
       gemma_tokenizer_class},
      {{"GPT2Tokenizer"}, {"gpt2", "olmo3"}, gpt2_tokenizer_class},
      {{"Qwen2Tokenizer"},
       {"qwen2", "qwen3", "qwen3_moe", "qwen2_5_vl", "qwen3_vl", "qwen3_next"},
       qwen2_tokenizer_class},
      {{"Qwen3_5Tokenizer"},
       {"qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"},
       qwen3_5_tokenizer_class},
      {{"BaichuanTokenizer", "BaiChuanTokenizer"}, {"baichuan"}, baichuan_tokenizer_class, true},
      {{"ChatGLMTokenizer", "ChatGLM4Tokenizer"}, {"chatglm"}, chatglm_tokenizer_class, true},
  };
  return kClasses;
}

/// The name of the tokenizer's class, or else the model's type, or else nothing.
std::string class_or_model_type(const Config& settings, const Repository& repository) {
  std::optional<std::string> name = settings.get<std::string>("tokenizer_class");
  if (!name || name->starts_with("Qwen2Tokenizer")) {
    const Config model = config_or_empty(repository, "config.json");
    const auto type = model.get<std::string>("model_type");
    // Qwen3.5's checkpoints name Qwen2's class, which transformers overrules too.
    if (type && type->starts_with("qwen3_5")) return *type;
    if (!name)
      name = model.has("tokenizer_class") ? model.get<std::string>("tokenizer_class") : type;
  }
  const std::string found = name.value_or("");
  return found.ends_with("TokenizerFast") ? found.substr(0, found.rfind("Fast")) : found;
}

}  // namespace

Config config_or_empty(const Repository& repository, const std::string& file) {
  const std::optional<fs::path> path = repository.find(file);
  return path ? Config::read(*path) : Config(Json::object(), file);
}

text::TokenizerClass sentencepiece_tokenizer_class(const Config& settings) {
  return {.format = text::TokenizerClass::Format::sentencepiece,
          .prepend_scheme = text::PrependScheme::all,
          .named_tokens = {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}},
          .add_bos_token = settings.get<bool>("add_bos_token").value_or(true),
          .add_eos_token = settings.flag("add_eos_token")};
}

text::TokenizerClass tokenizer_class_of(const Repository& repository) {
  if (text::has_only_tekken(repository))
    return tekken_tokenizer_class(config_or_empty(repository, "tokenizer_config.json"));
  const bool has_json = repository.has("tokenizer.json");
  if (has_json ? !repository.has("tokenizer.model") : !text::has_tokenizer_files(repository))
    return {};

  const Config settings = config_or_empty(repository, "tokenizer_config.json");
  const std::string name = class_or_model_type(settings, repository);
  std::vector<std::string_view> known;
  for (const auto& [names, model_types, describe, remote] : tokenizer_classes()) {
    if (std::ranges::count(names, name) + std::ranges::count(model_types, name) > 0) {
      return remote || !has_json ? describe(settings, repository) : text::TokenizerClass();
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
