#include "server/served_model.h"

#include <nlohmann/json.hpp>

#include "base/random.h"
#include "model/families/tokenizer_classes.h"
#include "runtime/opened_model.h"
#include "train/data/fallback_template.h"

namespace kbit {
namespace {

/// Renders a sample conversation. Returns "" if the chat format rejects it.
std::string rendered_sample(const text::ChatFormat& format, std::string_view conversation) {
  try {
    return format.render(parse_json(conversation, "a sample")).text;
  } catch (const Error&) {
    return {};
  }
}

bool sample_shows(const text::ChatFormat& format, std::string_view text,
                  std::string_view conversation) {
  return rendered_sample(format, conversation).find(text) != std::string::npos;
}

/// The first GLM-4 takes tools as a member of a system message.
bool lists_tools_in_message(const text::ChatFormat& format) {
  return sample_shows(format, "## mark", R"([{"role": "system", "content": "", "tools": [
      {"type": "function", "function": {"name": "mark"}}]}, {"role": "user", "content": "Hi"}])");
}

/// Later GLM-4 releases take tools as a variable, but a call is still the metadata of a turn.
bool lists_tools_for_metadata_calls(const text::ChatFormat& format) {
  return sample_shows(format, "## mark", R"({"messages": [{"role": "user", "content": "Hi"}],
             "tools": [{"type": "function", "function": {"name": "mark"}}]})") &&
         sample_shows(format, "<|assistant|>mark", R"([{"role": "user", "content": "Hi"},
             {"role": "assistant", "metadata": "mark", "content": "{}"}])");
}

const text::ToolSyntax* syntax_of_calls(const text::ChatFormat& format) {
  const std::string text = rendered_sample(format, R"({"add_generation_prompt": false, "messages": [
      {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [
        {"id": "call12345", "type": "function", "function": {"name": "mark", "arguments": {}}}]}]})");
  for (const text::ToolSyntax& syntax : text::tool_syntaxes()) {
    const std::string call = fmt::format("{}mark{}{{", syntax.before_name, syntax.after_name);
    if (text.find(syntax.opener) != std::string::npos && text.find(call) != std::string::npos)
      return &syntax;
  }
  return nullptr;
}

void find_tool_format(ServedModel& model, const ServeOptions& options) {
  model.tool_chat = model.chat;
  model.tool_syntax = text::find_tool_syntax(options.tool_call_parser);
  const text::ToolSyntax* glm4 = text::find_tool_syntax("glm4");
  if ((model.tool_syntax == nullptr || model.tool_syntax == glm4) &&
      syntax_of_calls(*model.chat) == nullptr) {
    model.lists_tools_in_message = lists_tools_in_message(*model.chat);
    if (model.lists_tools_in_message || lists_tools_for_metadata_calls(*model.chat)) {
      model.tool_syntax = glm4;
      return;
    }
  }
  // A chat format that is built from ids has no template for a fallback template to extend.
  if (model.chat->template_source().empty()) {
    model.tool_syntax = nullptr;
    return;
  }
  const train::ModelText text{model.vocabulary->tokenizer, model.chat, model.end_ids,
                              options.allow_special_tokens};
  const train::TrainingFormat chosen = train::choose_format(
      {.tools = true, .calls = true, .result_roles = {"tool"}}, text, train::EndTokens(text, ""));
  model.tool_chat = chosen.format;
  const text::ToolSyntax* implied = syntax_of_calls(chosen.format);
  if (model.tool_syntax == nullptr) model.tool_syntax = implied;
  if (!chosen.fallback_template.empty() && model.tool_syntax != implied) {
    throw error("the chat template does not support tools, so they use the hermes format")
        .cure("drop --tool-call-parser {}, or give a --chat-template for it",
              options.tool_call_parser);
  }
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
  find_tool_format(*this, options);
  const std::string source = chat->template_source();
  has_reasoning = options.reasoning_parser == "auto"
                      ? source.find(text::kReasoningOpener) != std::string::npos ||
                            source.find(text::kReasoningCloser) != std::string::npos
                      : options.reasoning_parser != "none";
}

}  // namespace kbit
