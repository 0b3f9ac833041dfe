#include "convert/export_text.h"

#include <algorithm>
#include <limits>

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "convert/merge/merge_plan.h"
#include "model/families/tokenizer_classes.h"
#include "model/gguf/architecture.h"
#include "text/output/output_syntax.h"
#include "text/tokenizer/formats/tokenizer_config.h"

namespace kbit {
namespace {

std::vector<TokenId> sample_chat_ids(const std::optional<text::ChatFormat>& chat) {
  if (!chat) return {};
  try {
    return chat->render(Json::parse(R"([{"role": "user", "content": "Hi"}])")).ids;
  } catch (const Error& failure) {
    log::warning("the chat template fails on a plain question: {}", failure.cause());
    return {};
  }
}

}  // namespace

ExportedText::ExportedText(const OpenedModel& opened, int context)
    : templates_(chat_templates_with_defaults(opened)) {
  const Repository& repository = opened.repository;
  const text::TokenizerClass tokenizer_class = tokenizer_class_of(repository);
  tokenizer_ = text::Tokenizer::load(repository, tokenizer_class);
  std::optional<text::ChatFormat>& chat = modelfile_.chat;
  chat = text::ChatFormat::load(repository, tokenizer_, opened.options, tokenizer_class);
  const int rows = opened.architecture.spec.vocab_size;
  const bool takes_plain_text = opened.takes_plain_text();
  const text::TokenizerConfig config(repository, tokenizer_class);
  std::optional<TokenId> bos;
  if (config.named_tokens().contains("bos_token"))
    bos = tokenizer_->id_of(config.named_tokens().at("bos_token").content);
  const Architecture& model = opened.architecture;
  vocabulary_.emplace(*tokenizer_, rows,
                      takes_plain_text ? std::vector<TokenId>() : sample_chat_ids(chat), bos,
                      GgufArchitecture::of(model.family, model.spec).prefers_merges);
  if (chat && chat->is_built_from_ids()) {
    templates_ = {{"default", tokenizer_class.chat_builder.as_template(*tokenizer_)}};
    chat = chat->with_template(templates_["default"]);
  }
  if (vocabulary_->chat_needs_space()) {
    for (auto& [use, source] : templates_) source = fmt::format("{{{{ ' ' }}}}{{# #}}\n{}", source);
    chat = chat->with_template(templates_.at("default"));
  }
  if (takes_plain_text) chat.reset();

  if (const std::optional<TokenId> id = vocabulary_->start_id())
    modelfile_.start_token = vocabulary_->spelling(*id);
  end_ids_ = all_end_ids(opened, *tokenizer_);
  if (chat) {
    for (const TokenId id : text::syntax_stop_ids(*chat, *tokenizer_)) {
      if (std::ranges::count(end_ids_, id) == 0) end_ids_.push_back(id);
    }
  }
  std::erase_if(end_ids_, [&](TokenId id) { return id < 0 || id >= rows; });

  const GenerationConfig generation = opened.generation_config();
  modelfile_.stop = generation.stop({});
  for (const TokenId id : end_ids_) {
    // Only special tokens become stop strings: an ordinary token's text may occur inside other
    // tokens.
    if (tokenizer_->is_special(id)) modelfile_.stop.push_back(vocabulary_->spelling(id));
  }
  modelfile_.sampling = generation.sampling({});
  modelfile_.context = context;
  if (const int most = generation.max_tokens({}); most != std::numeric_limits<int>::max())
    modelfile_.max_tokens = most;
}

void ExportedText::describe(const std::string& name, gguf::Metadata& metadata) {
  metadata.add("general.name", vocabulary_->name_for_llama_cpp(name));
  const SamplingParams& sampling = modelfile_.sampling;
  metadata.add("general.sampling.temp", sampling.temperature);
  metadata.add("general.sampling.top_k", std::max(0, sampling.top_k));
  metadata.add("general.sampling.top_p", sampling.top_p);
  metadata.add("general.sampling.min_p", sampling.min_p);
  metadata.add("general.sampling.penalty_repeat", sampling.repetition_penalty);
  if (sampling.repetition_penalty != 1)
    metadata.add("general.sampling.penalty_last_n", modelfile_.context);
  vocabulary_->describe(end_ids_, metadata);
  for (const auto& [use, source] : templates_)
    metadata.add(use == "default" ? "tokenizer.chat_template" : "tokenizer.chat_template." + use,
                 source);
  for (const std::string& note : vocabulary_->notes) log::info("note: {}", note);
  for (const std::string& warning : vocabulary_->warnings) log::warning("{}", warning);
}

}  // namespace kbit
