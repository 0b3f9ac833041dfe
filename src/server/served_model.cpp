#include "server/served_model.h"

#include <nlohmann/json.hpp>

#include "base/random.h"
#include "model/families/tokenizer_classes.h"
#include "runtime/opened_model.h"
#include "train/data/fallback_template.h"

namespace kbit {
namespace {

void find_tool_format(ServedModel& model, const ServeOptions& options) {
  const text::ToolSyntax* forced = text::find_tool_syntax(options.tool_call_parser);
  const auto is_allowed = [&](const text::ToolSyntax& syntax) {
    return forced == nullptr || forced->name == syntax.name;
  };
  model.tool_chat = model.chat;
  // A syntax with its own detection needs no template that renders `tool_calls`.
  const text::ToolSyntax* own = text::detect_tool_syntax(*model.chat);
  if (own != nullptr && own->detect != nullptr && is_allowed(*own)) {
    model.syntax.tools = own;
    return;
  }
  // A chat format that is built from ids has no template for a fallback template to extend.
  if (model.chat->template_source().empty()) return;
  const train::ModelText text{model.vocabulary->tokenizer, model.chat, model.end_ids,
                              options.allow_special_tokens};
  const train::TrainingFormat chosen = train::choose_format(
      {.tools = true, .calls = true, .result_roles = {"tool"}}, text, train::EndTokens(text, ""));
  model.tool_chat = chosen.format;
  const bool is_extended = !chosen.fallback_template.empty();
  const text::ToolSyntax* implied = is_extended ? text::detect_tool_syntax(chosen.format) : own;
  model.syntax.tools = implied != nullptr ? implied : forced;
  if (implied == nullptr || is_allowed(*implied)) return;
  const CurableError contradiction =
      is_extended ? error("the chat template does not support tools, so they use the hermes format")
                  : error("the chat template writes tool calls in the {} format", implied->name);
  throw contradiction.cure("drop --tool-call-parser {}, or give a --chat-template for it",
                           options.tool_call_parser);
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

ServedModel::ServedModel(const Repository& repository, const ServeOptions& options,
                         ServedVocabularies& vocabularies)
    : generation(read_generation_config(repository).for_serving()), end_ids(generation.end_ids()) {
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
  find_tool_format(*this, options);
  syntax.reasoning = choose_reasoning(*chat, options.reasoning_parser);
  shows_response_format = chat->template_source().find("response_format") != std::string::npos;
}

}  // namespace kbit
