// A tokenizer in llama.cpp's terms.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/gguf/writer.h"
#include "text/tokenizer/tokenizer.h"

namespace kbit {

class GgufVocabulary {
 public:
  /// `rows` is the model's number of tokens. `chat_ids` are those of any chat prompt, or empty.
  /// Where llama.cpp cannot tokenize both chats and raw text as kbit does, chats win. `bos` is the
  /// template's `bos_token`, and `prefers_merges` is GgufArchitecture's.
  /// `tokenizer` must outlive this. Throws if llama.cpp has no such tokenizer.
  GgufVocabulary(const text::Tokenizer& tokenizer, int rows, std::span<const TokenId> chat_ids,
                 std::optional<TokenId> bos, bool prefers_merges);

  /// Adds the tokenizer's keys. `end_ids` are the EOS tokens.
  void describe(std::vector<TokenId> end_ids, gguf::Metadata& metadata);

  const std::string& spelling(TokenId id) const { return tokens_[id]; }
  /// The token that llama.cpp and Ollama will put before every text, if any.
  std::optional<TokenId> start_id() const { return start_id_; }
  /// Whether the template must write the space that kbit puts before a chat.
  bool chat_needs_space() const { return chat_needs_space_; }
  /// `name`, changed if need be: llama.cpp lets special tokens swallow white space if the model's
  /// name says Phi-3.
  std::string name_for_llama_cpp(std::string name) const;

  std::vector<std::string> notes;
  std::vector<std::string> warnings;

 private:
  void list_tokens(int rows);
  void choose_bos(std::span<const TokenId> chat_ids);
  void choose_gemma4_model(std::span<const TokenId> chat_ids);
  void describe_ends(std::vector<TokenId> end_ids, gguf::Metadata& metadata);

  const text::Tokenizer& tokenizer_;
  const text::Pipeline& pipeline_;
  /// The value of `tokenizer.ggml.model`.
  std::string model_ = "llama";
  /// The pre-tokenizer's name. Empty for a SentencePiece tokenizer.
  std::string pre_tokenizer_;
  std::vector<text::Bpe::Merge> merges_;
  /// Ollama reads the merges of a Gemma 4 whatever `model_` is.
  bool writes_merges_ = false;
  // These three are indexed by token id.
  std::vector<std::string> tokens_;
  std::vector<std::int32_t> types_;
  std::vector<float> scores_;
  std::optional<TokenId> bos_;
  std::optional<TokenId> start_id_;
  bool adds_space_ = false;
  bool chat_needs_space_ = false;
};

}  // namespace kbit
