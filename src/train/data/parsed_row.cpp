#include "train/data/parsed_row.h"

#include <algorithm>
#include <variant>

#include <nlohmann/json.hpp>

namespace kbit::train {
namespace {

Json prompt_part(const Sample& sample) {
  if (const auto* text = std::get_if<TextSample>(&sample)) return text->prompt;
  const auto& chat = std::get<ChatSample>(sample);
  return chat.slice(0, chat.prompt_messages);
}

Json completion_part(const Sample& sample) {
  if (const auto* text = std::get_if<TextSample>(&sample)) return text->completion;
  const auto& chat = std::get<ChatSample>(sample);
  return chat.slice(chat.prompt_messages, chat.messages.size());
}

/// Whether the sample has a prompt besides any system message.
bool has_prompt_part(const Sample& sample) {
  if (const auto* text = std::get_if<TextSample>(&sample)) return !text->prompt.empty();
  return std::ranges::any_of(prompt_part(sample),
                             [](const Json& message) { return message["role"] != "system"; });
}

Json whole_sample(const Sample& sample) {
  if (const auto* text = std::get_if<TextSample>(&sample)) return text->prompt + text->completion;
  return std::get<ChatSample>(sample).messages;
}

}  // namespace

Json ParsedRow::as_json(RowKind kind) const {
  const auto* chat = std::get_if<ChatSample>(&sample);
  Json row;
  if (kind == RowKind::prompts) {
    row = {{"prompt", prompt_part(sample)}};
    row.update(columns);
  } else if (rejected && has_prompt_part(sample)) {
    row = {{"prompt", prompt_part(sample)},
           {"chosen", completion_part(sample)},
           {"rejected", completion_part(*rejected)}};
  } else if (rejected) {
    row = {{"chosen", whole_sample(sample)}, {"rejected", whole_sample(*rejected)}};
  } else if (has_prompt_part(sample)) {
    row = {{"prompt", prompt_part(sample)}, {"completion", completion_part(sample)}};
  } else {
    row = {{chat != nullptr ? "messages" : "text", whole_sample(sample)}};
  }
  if (chat != nullptr) row.update(chat->context);
  if (kind != RowKind::answers && !label.is_null()) row["label"] = label;
  if (!label_name.empty()) row["label_text"] = label_name;
  if (margin != 0) row["margin"] = margin;
  return row;
}

PromptRow ParsedRow::as_prompt(size_t messages) const {
  const auto* chat = std::get_if<ChatSample>(&sample);
  return {chat != nullptr ? chat->slice(0, messages) : prompt_part(sample), columns};
}

}  // namespace kbit::train
