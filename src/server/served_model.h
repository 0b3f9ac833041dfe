#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "formats/repository.h"
#include "kbit/server.h"
#include "model/embedding_config.h"
#include "model/generation_config.h"
#include "model/loading/plan.h"
#include "text/chat/chat_format.h"
#include "text/output/output_syntax.h"

namespace kbit {

/// A tokenizer, which adapters share if their files are the same.
class ServedVocabulary {
 public:
  explicit ServedVocabulary(std::shared_ptr<const text::Tokenizer> loaded)
      : tokenizer(std::move(loaded)) {}

  /// The token trie for constrained decoding, which is built on first use.
  std::shared_ptr<const grammar::TokenTrie> trie() const;

  const std::shared_ptr<const text::Tokenizer> tokenizer;

 private:
  mutable std::once_flag is_trie_built_;
  mutable std::shared_ptr<const grammar::TokenTrie> trie_;
};

/// Loaded tokenizers, keyed by a digest of their files.
using ServedVocabularies = std::map<size_t, std::weak_ptr<const ServedVocabulary>>;

enum class Task { generate, embed, classify };

/// The base model or an adapter, as requests see it. Thread-safe.
struct ServedModel {
  /// Loads the tokenizer, chat template, generation config and embedding config of `repository`.
  ServedModel(const Repository& repository, const Architecture& architecture,
              const ServeOptions& options, ServedVocabularies& vocabularies);

  /// The model's names in requests. The first is its main name.
  std::vector<std::string> names;
  /// The name of an adapter's base.
  std::string parent;
  /// Null for the base.
  std::shared_ptr<const EngineAdapter> adapter;

  std::set<Task> tasks;
  EmbeddingConfig embedding;
  std::optional<ScoreHead> score_head;
  /// An adapter's score head that cannot take the place of the base's head stays on the host, as
  /// this [labels, hidden size] matrix. Otherwise it is empty.
  std::vector<float> score_weight;

  std::shared_ptr<const ServedVocabulary> vocabulary;
  GenerationConfig generation;
  std::vector<TokenId> end_ids;
  std::optional<text::ChatFormat> chat;
  /// The chat format for conversations with tools: `chat`, or the fallback template.
  std::optional<text::ChatFormat> tool_chat;
  /// The syntax of tool calls is null if the template uses an unknown one.
  text::OutputSyntax syntax;
  /// Whether the template tells the model the schema that its answer must follow.
  bool shows_response_format = false;
};

}  // namespace kbit
