// The real chat templates of model families, with a tokenizer that has their markers.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "base/files.h"
#include "text/tiny_tokenizers.h"

namespace kbit::text {

/// Returns the source of a template in ../shared/data, or an empty string if it is absent.
inline std::string family_template(std::string_view name) {
  const std::filesystem::path data = KBIT_SHARED_DATA;
  for (const char* folder : {"new-families/chat-templates", "chat-templates"}) {
    const std::filesystem::path file = data / folder / (std::string(name) + ".jinja");
    if (std::filesystem::exists(file)) return read_file(file);
  }
  return {};
}

/// A byte-level tokenizer with the markers of every syntax, as special or as ordinary tokens.
inline TinyFile family_tokenizer_file(bool are_special) {
  // clang-format off
  const Strings markers{
      "<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>",
      "<arg_value>", "</arg_value>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]",
      "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>", "<|channel|>",
      "<|message|>", "<|start|>", "<|constrain|>", "<|eom|>", "<|tool_call_start|>",
      "<|tool_call_end|>", "<function_calls>", "</function_calls>", "<｜tool▁calls▁begin｜>",
      "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"};
  const Strings turn_markers{
      "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|assistant|>", "<|observation|>", "<|turn>",
      "<turn|>", "<|tool_response>", "<tool_response|>", "<|return|>", "<|call|>", "<|eot|>",
      "<|end_of_text|>", "[INST]", "[/INST]"};
  // clang-format on
  TinyFile file = byte_level_file();
  for (const std::string& marker : markers)
    file.added(marker, are_special ? Strings{"special"} : Strings());
  for (const std::string& marker : turn_markers) file.added(marker, {"special"});
  if (!are_special) {
    for (Json& token : file.json["added_tokens"]) {
      if (token["content"] == "<|end|>") token["special"] = false;
    }
  }
  return file;
}

}  // namespace kbit::text
