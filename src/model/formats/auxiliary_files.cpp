#include "model/formats/auxiliary_files.h"

#include <set>

#include <fnmatch.h>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "model/embedding_config.h"
#include "model/families/tokenizer_classes.h"
#include "model/generation_config.h"
#include "text/chat/chat_templates.h"
#include "text/tokenizer/formats/gguf_tokenizer.h"
#include "text/tokenizer/formats/tokenizer_files.h"

namespace kbit {
namespace {

/// An offline cache may well lack the files that kbit itself does not read.
enum class Need { always, if_available };

void copy_files(const Repository& repository, const fs::path& folder, Need need,
                std::initializer_list<std::string> patterns) {
  std::set<std::string> files;
  const std::vector<std::string> known = repository.files();
  for (const std::string& pattern : patterns) {
    if (pattern.find('*') == std::string::npos) files.insert(pattern);
    for (const std::string& file : known) {
      if (fnmatch(pattern.c_str(), file.c_str(), FNM_PATHNAME) == 0) files.insert(file);
    }
  }
  for (const std::string& file : files) {
    std::optional<fs::path> path;
    try {
      path = repository.find(file);
    } catch (const Error& failure) {
      if (need == Need::always) throw;
      log::warning("leaving out {}: {}", file, failure.cause());
    }
    if (!path) continue;
    fs::create_directories((folder / file).parent_path());
    write_file(folder / file, read_file(*path));
  }
}

/// Writes the files that neither a GGUF model nor the adapter on it has.
void write_files_of_gguf(const Repository& repository, const fs::path& folder) {
  write_json_file(folder / "generation_config.json", find_generation_config(repository)->json());
  const std::optional<text::GgufTokenizer> tokenizer = text::GgufTokenizer::of(repository);
  if (!tokenizer) return;
  if (!text::has_tokenizer_files(repository))
    write_file(folder / "tokenizer.json", tokenizer->tokenizer_json());
  if (!repository.has("tokenizer_config.json")) {
    // A model's own tokenizer class would replace parts of tokenizer.json with its defaults.
    Json config{{"tokenizer_class", "PreTrainedTokenizerFast"},
                {"clean_up_tokenization_spaces", false},
                {"model_input_names", {"input_ids", "attention_mask"}}};
    config.update(Json(tokenizer->named_tokens()));
    write_json_file(folder / "tokenizer_config.json", config);
  }
  write_chat_templates(text::ChatTemplates::find(repository).sources_with_defaults(Json::object()),
                       folder);
}

}  // namespace

void write_chat_templates(const std::map<std::string, std::string>& sources,
                          const fs::path& folder) {
  const fs::path others = folder / "additional_chat_templates";
  for (const auto& [name, source] : sources) {
    if (name != "default") fs::create_directories(others);
    write_file(name == "default" ? folder / "chat_template.jinja" : others / (name + ".jinja"),
               source);
  }
}

void copy_auxiliary_files(const Repository& repository, const fs::path& folder) {
  if (repository.is_gguf()) write_files_of_gguf(repository, folder);
  copy_files(repository, folder, Need::always,
             {"generation_config.json", "tokenizer.json", "tokenizer_config.json",
              "chat_template.jinja", "chat_template.json", "additional_chat_templates/*"});
  // Beside another tokenizer file, this one would change which of them transformers reads.
  if (text::has_only_tekken(repository))
    copy_files(repository, folder, Need::always, {"tekken.json"});
  // Loading the tokenizer downloads the files that it needs.
  const text::TokenizerClass tokenizer_class = tokenizer_class_of(repository);
  if (tokenizer_class.format != text::TokenizerClass::Format::tokenizer_json) {
    text::read_tokenizer_files(repository, tokenizer_class);
  }
  copy_files(repository, folder, Need::if_available,
             {"special_tokens_map.json", "added_tokens.json", "tokenizer.model", "vocab.json",
              "merges.txt", "tokenization_*.py", "*LICENSE*", "NOTICE*", "USE_POLICY*"});
}

void copy_embedding_config(const Repository& repository, const fs::path& folder) {
  for (const std::string& file : EmbeddingConfig::read(repository).files)
    copy_files(repository, folder, Need::always, {file});
}

void copy_files_for_transformers(const Repository& repository, const Config& config,
                                 const fs::path& folder) {
  copy_files(repository, folder, Need::if_available, {"*processor_config.json"});
  // The modules that the config names import others.
  if (config.has("auto_map")) copy_files(repository, folder, Need::if_available, {"*.py"});
}

}  // namespace kbit
