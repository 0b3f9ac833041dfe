#include "runtime/embedder.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/strings.h"

namespace kbit {
namespace {

std::string embedding_prompt(const EmbeddingConfig& config, const EmbedOptions& options) {
  if (options.prompt_name.empty()) return options.prompt.value_or(config.default_prompt);
  if (options.prompt) throw error("both prompt and prompt_name are given").cure("drop one");
  const auto found = config.prompts.find(options.prompt_name);
  if (found != config.prompts.end()) return found->second;
  std::vector<std::string> names;
  names.reserve(config.prompts.size());
  for (const auto& [name, prompt] : config.prompts) names.push_back(name);
  throw error("prompt_name is '{:.100}', but the model has no such prompt", options.prompt_name)
      .cure("{}give the text itself as prompt",
            names.empty() ? "" : fmt::format("choose among {}, or ", first_few(names)));
}

InputFormat embedding_format(const Embedder::Source& model, const EmbedOptions& options) {
  const EmbeddingConfig& config = model.config;
  if (config.uses_chat_template && !model.chat) {
    throw error("the model embeds each text as a chat message, but it has no chat template")
        .cure("give one with --chat-template");
  }
  return {.tokenizer = &model.tokenizer,
          .chat = config.uses_chat_template ? &*model.chat : nullptr,
          .add_generation_prompt = config.add_generation_prompt,
          .prompt = embedding_prompt(config, options),
          .add_special_tokens = options.add_special_tokens,
          .max_tokens = std::min(model.context, config.max_tokens),
          .truncate_prompt_tokens = options.truncate_prompt_tokens,
          .truncation_side =
              options.truncation_side.empty() ? config.truncation_side : options.truncation_side};
}

}  // namespace

Embedder::Embedder(const Source& model, const EmbedOptions& options)
    : encoder_(embedding_format(model, options)) {
  const EmbeddingConfig& config = model.config;
  const std::optional<Pooling::Mode> mode =
      options.pooling.empty() ? config.mode : pooling_mode_named(options.pooling);
  if (!mode) {
    throw error("the model has no {} that says how to pool its hidden states", kModulesFile)
        .cure("set --pooling to last or mean");
  }
  pooling_ = {*mode, config.includes_prompt ? 0 : encoder_.prompt_tokens()};
  const int kept = options.dimensions.value_or(model.hidden_size);
  if (kept < 1 || kept > model.hidden_size) {
    throw error("dimensions is {}, but the model's embeddings have {}", kept, model.hidden_size)
        .cure("set it between 1 and {}", model.hidden_size);
  }
  if (options.normalize.value_or(config.normalizes)) normalized_dimensions_ = kept;
  dimensions_ = options.dimensions ? kept : std::min(kept, config.truncate_dim.value_or(kept));
}

std::vector<float> Embedder::finish(std::vector<float> pooled) const {
  double squares = 0;
  for (int i = 0; i < normalized_dimensions_; ++i) squares += double{pooled[i]} * pooled[i];
  pooled.resize(dimensions_);
  if (squares == 0) return pooled;
  const double length = std::sqrt(squares);
  for (float& value : pooled) value = static_cast<float>(value / length);
  return pooled;
}

}  // namespace kbit
