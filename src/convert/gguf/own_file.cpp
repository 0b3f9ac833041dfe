#include "convert/gguf/own_file.h"

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "convert/merge/merge_plan.h"
#include "formats/gguf/own_keys.h"
#include "model/families/tokenizer_classes.h"
#include "text/chat/chat_templates.h"
#include "text/tokenizer/formats/tokenizer_files.h"

namespace kbit {

bool adds_tokens_to_base(const OpenedModel& opened) {
  const Repository& repository = opened.repository;
  if (!text::has_tokenizer_files(repository)) return false;
  const auto stored =
      repository.gguf().keys().find<std::vector<std::string_view>>("tokenizer.ggml.tokens");
  if (!stored) return true;
  // Converters and normalizers respell the spaces in added tokens.
  const auto without_spaces = [](std::string_view token) {
    return replace_all(replace_all(token, "▁", ""), " ", "");
  };
  const auto tokenizer = text::Tokenizer::load(repository, tokenizer_class_of(repository));
  for (TokenId id = 0; id < tokenizer->size() && id < std::ssize(*stored); ++id) {
    const std::string_view token = tokenizer->spelling(id);
    if (token.empty() || tokenizer->is_ordinary(id)) continue;
    if (without_spaces(token) != without_spaces((*stored)[id])) return true;
  }
  return false;
}

void describe_as_base(const OpenedModel& opened, int context, const GgufFileType* type,
                      gguf::Metadata& metadata) {
  const Repository& repository = opened.repository;
  const gguf::Keys& keys = repository.gguf().keys();
  std::map<std::string, gguf::Value, std::less<>> changed;
  if (type != nullptr) {
    changed["general.file_type"] = static_cast<std::uint32_t>(type->number);
    changed["general.quantization_version"] = std::uint32_t{2};
  }
  if (opened.options.max_model_len != 0) {
    changed[fmt::format("{}.context_length", keys.get<std::string_view>("general.architecture"))] =
        static_cast<std::uint32_t>(context);
  }
  const std::map<std::string, std::string> templates = chat_templates_with_defaults(opened);
  for (const auto& [use, source] : templates)
    changed[use == "default" ? "tokenizer.chat_template" : "tokenizer.chat_template." + use] =
        source;
  const auto tokenizer = text::Tokenizer::load(repository, tokenizer_class_of(repository));
  if (const std::optional<TokenId> id = tokenizer->eos_id())
    changed["tokenizer.ggml.eos_token_id"] = static_cast<std::uint32_t>(*id);

  // llama.cpp would prefer the base's template for tools to the one that has replaced it.
  const bool drops_tool_template =
      !templates.contains("tool_use") &&
      text::ChatTemplates::find(repository.underneath().value_or(repository))
          .sources_with_defaults(Json::object())
          .contains("tool_use");
  for (const std::string_view key : keys.starting_with("")) {
    if (drops_tool_template && key == "tokenizer.chat_template.tool_use") continue;
    if (key == gguf::kMergedAdaptersKey) continue;
    // The result is one file, with the writer's own alignment.
    if (!changed.contains(key) && key != "general.alignment" && !key.starts_with("split."))
      metadata.copy(key, keys);
  }
  for (const auto& [key, value] : changed) metadata.add(key, value);
}

void require_lora_targets_in(const GgufModelFile& base,
                             const std::vector<gguf::TensorInfo>& adapter) {
  for (const gguf::TensorInfo& factor : adapter) {
    const std::string name = factor.name.substr(0, factor.name.rfind('.'));
    if (base.reader().find(name) != nullptr) continue;
    throw error("the adapter changes {}, which {} has fused with other tensors", name,
                base.reader().path().string())
        .cure("drop --adapter-only, to export the merged model");
  }
}

}  // namespace kbit
