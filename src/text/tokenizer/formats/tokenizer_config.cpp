#include "text/tokenizer/formats/tokenizer_config.h"

#include <optional>
#include <string_view>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "text/tokenizer/formats/gguf_tokenizer.h"

namespace kbit::text {
namespace {

Error bad_config(const fs::path& file, std::string_view key, std::string_view expected) {
  return error("in {}, {} is not {}", file.string(), key, expected)
      .cure("correct the file, or fetch it again");
}

/// Reads a special token's string, or an object with `content` and flags.
AddedToken read_config_token(const Json& value, const fs::path& file, std::string_view key) {
  if (value.is_string()) return {.content = value.get<std::string>(), .special = true};
  if (!value.is_object() || !value.contains("content") || !value["content"].is_string()) {
    throw bad_config(file, key, "a string, or an object with a string as its content");
  }
  const auto flag = [&](const char* name, bool fallback = false) {
    if (!value.contains(name)) return fallback;
    if (value[name].is_boolean()) return value[name].get<bool>();
    throw bad_config(file, fmt::format("{}.{}", key, name), "true or false");
  };
  return {.content = value["content"].get<std::string>(),
          .special = flag("special"),
          .normalized = flag("normalized", !flag("special")),
          .single_word = flag("single_word"),
          .lstrip = flag("lstrip"),
          .rstrip = flag("rstrip")};
}

TokenId read_config_id(const std::string& digits, const fs::path& file) {
  const TokenId id = to_number<TokenId>(digits).value_or(-1);
  if (id < 0 || id > Vocabulary::kMaxId) throw bad_config(file, digits, "a token id");
  return id;
}

}  // namespace

TokenizerConfig::TokenizerConfig(const Repository& repository,
                                 const TokenizerClass& tokenizer_class)
    : tokenizer_class_(tokenizer_class) {
  for (const auto& [name, token] : tokenizer_class.named_tokens) named_[name] = {.content = token};
  if (const std::optional<fs::path> file = repository.find("tokenizer_config.json")) {
    const Json config = read_json_object(*file);
    read_special_tokens(config, *file);
    if (const auto listed = config.find("added_tokens_decoder"); listed != config.end()) {
      if (!listed->is_object()) throw bad_config(*file, "added_tokens_decoder", "an object");
      for (const auto& [id, token] : listed->items()) {
        listed_[read_config_id(id, *file)] =
            read_config_token(token, *file, "added_tokens_decoder." + id);
      }
      return;  // That list replaced the older files.
    }
  } else if (const auto tokenizer = GgufTokenizer::of(repository)) {
    for (const auto& [name, token] : tokenizer->named_tokens()) named_[name] = {.content = token};
  }
  if (const std::optional<fs::path> file = repository.find("special_tokens_map.json")) {
    read_special_tokens(read_json_object(*file), *file);
  }
  if (tokenizer_class.format == TokenizerClass::Format::tokenizer_json) return;
  if (const auto file = repository.find("added_tokens.json")) read_added_tokens(*file);
}

void TokenizerConfig::read_added_tokens(const fs::path& file) {
  const Json ids = read_json_object(file);
  for (const auto& [token, id] : ids.items()) {
    listed_[read_config_id(id.dump(), file)] = {.content = token};
  }
}

void TokenizerConfig::read_special_tokens(const Json& object, const fs::path& file) {
  for (const auto& [key, value] : object.items()) {
    if (key.ends_with("_token")) {
      // Switches such as add_bos_token end in the same word.
      if (value.is_boolean()) continue;
      named_.erase(key);
      if (!value.is_null()) named_[key] = read_config_token(value, file, key);
    } else if (key == "additional_special_tokens" || key == "extra_special_tokens") {
      if (value.is_object()) {
        for (const auto& [name, token] : value.items()) {
          named_[name] = read_config_token(token, file, key);
        }
      } else {
        for (const Json& token : value) unnamed_.push_back(read_config_token(token, file, key));
      }
    }
  }
}

void TokenizerConfig::apply(Pipeline& pipeline) const {
  AddedTokens& added = pipeline.added_tokens;
  const auto add = [&](AddedToken token, std::optional<TokenId> id = {}) {
    if (token.content.empty()) return;
    // The classes that wrap SentencePiece look for every token in the raw text.
    if (tokenizer_class_.format == TokenizerClass::Format::sentencepiece) token.normalized = false;
    // The `tokenizers` library numbers tokens itself.
    if (id && tokenizer_class_.format != TokenizerClass::Format::tokenizer_json) {
      added.put(std::move(token), *id);
    } else {
      added.add(std::move(token), pipeline.bpe.vocabulary());
    }
  };
  // A token that is known keeps its other flags.
  const auto add_special = [&](const AddedToken& token) {
    const std::optional<TokenId> id = added.id_of(token.content);
    AddedToken special = id ? added.by_id().at(*id) : token;
    special.special = true;
    add(special);
  };

  for (const auto& [id, token] : listed_) add(token, id);
  // New tokens are numbered in transformers' order.
  for (const char* name : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token",
                           "cls_token", "mask_token"}) {
    if (named_.contains(name)) add_special(named_.at(name));
  }
  for (const auto& [name, token] : named_) add_special(token);
  for (const AddedToken& token : unnamed_) add_special(token);

  const auto id_of = [&](const char* name) {
    return named_.contains(name) ? added.id_of(named_.at(name).content) : std::nullopt;
  };
  const std::optional<TokenId> bos = id_of("bos_token");
  const std::optional<TokenId> eos = id_of("eos_token");
  if (bos && tokenizer_class_.add_bos_token) pipeline.start_ids.push_back(*bos);
  if (eos && tokenizer_class_.add_eos_token) pipeline.end_ids.push_back(*eos);
  if (eos) pipeline.eos_id = eos;
  pipeline.pad_id = id_of("pad_token");
}

}  // namespace kbit::text
