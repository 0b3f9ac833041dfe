#include "runtime/model_files.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "base/message.h"
#include "formats/weight_files.h"
#include "model/adapter/adapter_base.h"
#include "model/adapter/gguf_lora.h"
#include "model/adapter/lora_config.h"
#include "model/embedding_config.h"
#include "runtime/checkpoint_manifest.h"
#include "text/chat/chat_templates.h"
#include "text/tokenizer/formats/tokenizer_files.h"

namespace kbit {
namespace {

/// Overlays the base with the adapter's tokenizer, chat template, generation config and embedding
/// config. Files that depend on one another come from the same repository.
Repository with_text_files_of(const Repository& adapter, const Repository& base) {
  if (adapter.is_gguf()) return base.overlaid_with(adapter, [](std::string_view) { return false; });
  const bool has_tokenizer = text::has_tokenizer_files(adapter);
  const bool has_settings = adapter.has("tokenizer_config.json");
  const bool has_template = !text::ChatTemplates::find(adapter).empty();
  const bool has_generation = adapter.has("generation_config.json");
  const bool has_pooling = has_pooling_module(adapter);
  return base.overlaid_with(adapter, [=](std::string_view file) {
    const auto is_among = [&](std::initializer_list<std::string_view> names) {
      return std::ranges::count(names, file) > 0;
    };
    if (is_among({"tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "merges.txt"}))
      return has_tokenizer;
    if (is_among({"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}))
      return has_settings;
    if (file.starts_with("chat_template.") || file.starts_with("additional_chat_templates/"))
      return has_template;
    if (is_embedding_config_file(file)) return has_pooling;
    return has_generation && file == "generation_config.json";
  });
}

Repository open_base_of(const Repository& adapter) {
  const AdapterBase base = AdapterBase::read(adapter);
  const std::string cure =
      format_message("give the base as MODEL, as in: BASE --adapter {}", adapter.name());
  if (base.name.empty())
    throw error("the adapter {} does not name its base model", adapter.name()).cure("{}", cure);
  try {
    Repository repository = Repository::open(base.name, base.revision);
    if (!repository.is_gguf()) repository.require("config.json");
    return repository;
  } catch (const Error& failure) {
    throw error("the adapter {} was trained on {}, but {}", adapter.name(), base.name,
                failure.cause())
        .cure("{}; if it has moved, {}", failure.cure(), cure);
  }
}

Repository open_adapter(const std::string& name) {
  Repository adapter = Repository::open(name);
  if (adapter.is_gguf() && !is_gguf_lora(adapter)) {
    throw error("{} is a whole model, and no adapter", name)
        .cure("give it as MODEL, or give --adapter a GGUF LoRA");
  }
  if (!adapter.is_gguf() && !adapter.has(kAdapterConfigFile)) {
    throw error("{} is no adapter, since it has no {}", name, kAdapterConfigFile)
        .cure("give --adapter a folder that PEFT or kbit train wrote, or a GGUF LoRA");
  }
  return adapter;
}

void refuse_unfinished_run(const fs::path& folder) {
  if (!fs::is_directory(folder) || !fs::exists(folder / train::kTrainerStateFile)) return;
  const std::optional<fs::path> checkpoint = train::find_checkpoint(folder);
  if (!checkpoint) return;
  throw error("the training run in {} has not finished", folder.string())
      .cure("use {}, or go on with `kbit train --resume-from-checkpoint`", checkpoint->string());
}

}  // namespace

void require_no_adapter_in(const fs::path& folder) {
  std::error_code absent;
  if (folder.empty() || !fs::exists(folder / kAdapterConfigFile, absent)) return;
  throw error("the output folder {} holds an adapter", folder.string()).cure("choose another");
}

std::vector<fs::path> ModelFiles::paths() const {
  // The adapter overlays the base.
  return repository.local_paths();
}

ModelFiles ModelFiles::with_adapter(const Repository& base, const std::string& adapter) {
  const Repository opened = open_adapter(adapter);
  return {adapter, with_text_files_of(opened, base), opened};
}

ModelFiles ModelFiles::open(const std::string& model, const TokenizerOptions& options) {
  const Repository given = Repository::open(model, options.revision);
  const bool is_adapter = given.has(kAdapterConfigFile) || is_gguf_lora(given);
  if (!is_adapter && !given.has("config.json")) refuse_unfinished_run(model);
  if (options.adapter.empty() && !is_adapter) return {model, given};

  // As in transformers, an adapter that lies beside a whole checkpoint belongs to that one.
  const bool is_base = !is_adapter || (given.has("config.json") && has_weights(given));
  if (!options.adapter.empty() && !is_base) {
    throw error("{} is an adapter itself, so --adapter {} cannot be added", model, options.adapter)
        .cure("give their base as MODEL, or drop --adapter");
  }
  const Repository adapter = options.adapter.empty() ? given : open_adapter(options.adapter);
  return {model, with_text_files_of(adapter, is_base ? given : open_base_of(adapter)), adapter,
          options.adapter.empty() ? BaseChoice::adapters : BaseChoice::users};
}

}  // namespace kbit
