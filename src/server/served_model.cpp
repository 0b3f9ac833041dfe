#include "server/served_model.h"

#include <nlohmann/json.hpp>

#include "base/random.h"
#include "model/families/tokenizer_classes.h"
#include "runtime/opened_model.h"
#include "server/sampling_defaults.h"
#include "text/output/tool_chat.h"

namespace kbit {
namespace {

void find_tasks(ServedModel& model, const Repository& repository, const Architecture& architecture,
                const ServeOptions& options) {
  model.score_head = architecture.score_head;
  if (model.score_head) {
    model.tasks = {Task::classify};
    return;
  }
  model.embedding = EmbeddingConfig::read(repository);
  if (pooling_mode_named(options.pooling) || model.embedding.mode) model.tasks.insert(Task::embed);
  if (!architecture.is_embedding_model()) model.tasks.insert(Task::generate);
}

const text::ReasoningSyntax* choose_reasoning(const text::ChatFormat& chat,
                                              const std::string& parser) {
  const text::ReasoningSyntax* implied = text::detect_reasoning_syntax(chat);
  if (parser == "auto") return implied;
  const text::ReasoningSyntax* forced = text::find_reasoning_syntax(parser);
  // With channels, neither an answer nor a call can be found without the parser.
  if (implied == nullptr || implied == forced || (forced == nullptr && !implied->has_channels()))
    return forced;
  throw error("the chat template writes reasoning in the {} format", implied->names[0])
      .cure("drop --reasoning-parser {}, or give a --chat-template for it", parser);
}

size_t digest_of_tokenizer(const Repository& repository) {
  size_t digest = 0;
  const bool has_json = repository.has("tokenizer.json");
  for (const char* file : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                           "added_tokens.json", "tokenizer.model", "vocab.json", "merges.txt"}) {
    // Files that the tokenizer may not need are not downloaded just for the digest.
    const bool counts = !has_json || !repository.needs_download(file);
    const std::optional<fs::path> path = counts ? repository.find(file) : std::nullopt;
    digest = mix_bits(digest + (path ? std::hash<std::string>()(read_file(*path)) : 0));
  }
  return digest;
}

}  // namespace

std::shared_ptr<const grammar::TokenTrie> ServedVocabulary::trie() const {
  std::call_once(is_trie_built_, [&] { trie_ = std::make_shared<grammar::TokenTrie>(*tokenizer); });
  return trie_;
}

ServedModel::ServedModel(const Repository& repository, const Architecture& architecture,
                         const ServeOptions& options, ServedVocabularies& vocabularies)
    : generation(
          read_generation_config(repository)
              .for_serving(server::read_generation_overrides(options.override_generation_config))),
      end_ids(generation.end_ids()) {
  find_tasks(*this, repository, architecture, options);
  const text::TokenizerClass tokenizer_class = tokenizer_class_of(repository);
  std::erase_if(vocabularies, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<const ServedVocabulary>& known = vocabularies[digest_of_tokenizer(repository)];
  vocabulary = known.lock();
  if (!vocabulary) {
    known = vocabulary =
        std::make_shared<ServedVocabulary>(text::Tokenizer::load(repository, tokenizer_class));
  }
  for (const TokenId id : vocabulary->tokenizer->stop_ids()) end_ids.push_back(id);
  chat = text::ChatFormat::load(repository, vocabulary->tokenizer, options, tokenizer_class);
  if (!chat) return;
  for (const TokenId id : text::syntax_stop_ids(*chat, *vocabulary->tokenizer))
    end_ids.push_back(id);
  const text::ToolChat tools = text::find_tool_chat(*chat, options.tool_call_parser);
  tool_chat = tools.format;
  syntax.tools = tools.syntax;
  syntax.reasoning = choose_reasoning(*chat, options.reasoning_parser);
  syntax.check_effort(Json::object(), *chat);
  shows_response_format = chat->template_source().find("response_format") != std::string::npos;
}

}  // namespace kbit
