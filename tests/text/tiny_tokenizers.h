// Tokenizers small enough to read. The ids that tests expect of them are those of the `tokenizers`
// library, version 0.23.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/tokenizer.h"

namespace kbit::text {

using Ids = std::vector<TokenId>;
using Strings = std::vector<std::string>;

/// A tokenizer.json to build on.
struct TinyFile {
  Json json =
      Json::parse(R"({"added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}})");

  TinyFile& token(const std::string& spelling) {
    Json& vocab = json["model"]["vocab"];
    vocab.emplace(spelling, vocab.size());
    return *this;
  }

  TinyFile& merges(const Strings& lines) {
    for (std::string line : lines) {
      json["model"]["merges"].push_back(line);
      token(line.erase(line.find(' '), 1));
    }
    return *this;
  }

  TinyFile& added(const std::string& content, const Strings& flags = {}) {
    token(content);
    Json entry{{"id", json["model"]["vocab"][content]}, {"content", content}};
    for (const char* flag : {"special", "normalized", "single_word", "lstrip", "rstrip"}) {
      entry[flag] = false;
    }
    for (const std::string& flag : flags) entry[flag] = true;
    json["added_tokens"].push_back(entry);
    return *this;
  }

  /// `pointer` is such as "/model/fuse_unk", and `value` is JSON.
  TinyFile& set(const std::string& pointer, std::string_view value) {
    json[Json::json_pointer(pointer)] = Json::parse(value);
    return *this;
  }

  std::shared_ptr<const Tokenizer> build() const { return Tokenizer::from_json(json.dump()); }
};

/// Like GPT-2's. The id of a byte is its value.
inline TinyFile byte_level_file() {
  constexpr std::string_view kByteLevel =
      R"({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true})";
  TinyFile file;
  for (int byte = 0; byte < 256; ++byte) file.token(to_byte_level(std::string(1, byte)));
  return file.merges({"h e", "Ġ t", "Ġt he", "a a", "b c", "a b", "1 2", "12 3", "Ġ Ġ", "' s"})
      .added("<|end|>", {"special"})
      .added("<|user|>", {"special"})
      .set("/pre_tokenizer", kByteLevel)
      .set("/decoder", kByteLevel);
}

/// Like Llama 2's. The id of a byte is its value plus three.
inline TinyFile byte_fallback_file() {
  TinyFile file;
  file.added("<unk>", {"special"}).added("<s>", {"special"}).added("</s>", {"special"});
  for (int byte = 0; byte < 256; ++byte) {
    constexpr std::string_view kDigits = "0123456789ABCDEF";
    file.token(std::string("<0x") + kDigits[byte / 16] + kDigits[byte % 16] + ">");
  }
  for (const char* letter : {"▁", "h", "i"}) file.token(letter);
  return file.merges({"h i", "▁ hi", "▁ ▁"})
      .set("/model/unk_token", R"("<unk>")")
      .set("/model/byte_fallback", "true")
      .set("/model/fuse_unk", "true")
      .set("/normalizer", R"({"type": "Sequence", "normalizers": [
          {"type": "Prepend", "prepend": "▁"},
          {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]})")
      .set("/post_processor", R"({"type": "TemplateProcessing", "pair": [],
          "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}},
                     {"Sequence": {"id": "A", "type_id": 0}}],
          "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}})")
      .set("/decoder", R"({"type": "Sequence", "decoders": [
          {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
          {"type": "ByteFallback"}, {"type": "Fuse"},
          {"type": "Strip", "content": " ", "start": 1, "stop": 0}]})");
}

/// The spellings of `ids`, with a space between them.
inline std::string spelled(const Tokenizer& tokenizer, const Ids& ids) {
  std::string text;
  for (const TokenId id : ids) text.append(text.empty() ? "" : " ").append(tokenizer.spelling(id));
  return text;
}

}  // namespace kbit::text
