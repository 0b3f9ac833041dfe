#include "text/output/output_format.h"

#include <algorithm>
#include <array>

#include <fmt/core.h>

#include "base/strings.h"
#include "text/tokenizer/tokenizer.h"

namespace kbit::text {
namespace {

constexpr std::array kToolSyntaxes{
    ToolSyntax{.name = "hermes",
               .opener = "<tool_call>",
               .before_name = "\n{\"name\": \"",
               .after_name = R"(", "arguments": )",
               .after_arguments = "}\n</tool_call>",
               .separator = "\n<tool_call>"},
    ToolSyntax{.name = "mistral",
               .opener = "[TOOL_CALLS]",
               .bracket = "[",
               .before_name = R"({"name": ")",
               .after_name = R"(", "arguments": )",
               .after_arguments = "}",
               .separator = ", ",
               .closer = "]"},
    ToolSyntax{.name = "llama3_json",
               .before_name = R"({"name": ")",
               .after_name = R"(", "parameters": )",
               .after_arguments = "}",
               .optional_token = "<|python_tag|>"},
    ToolSyntax{.name = "glm4", .after_name = "\n"},
};

}  // namespace

std::span<const ToolSyntax> tool_syntaxes() {
  return kToolSyntaxes;
}

const ToolSyntax* find_tool_syntax(std::string_view name) {
  const auto* found = std::ranges::find(kToolSyntaxes, name, &ToolSyntax::name);
  return found != kToolSyntaxes.end() ? found : nullptr;
}

std::string marked_as_special(std::string_view spelling) {
  return fmt::format("{0}{1}{0}", static_cast<char>(kSpecialMark), spelling);
}

Reasoning reasoning_after(const RenderedChat& prompt, const Tokenizer& tokenizer) {
  const auto ends_with = [&](std::string_view marker) {
    if (!trim(prompt.text).ends_with(marker)) return false;
    const std::optional<TokenId> id = tokenizer.id_of(marker);
    if (!id || !tokenizer.is_special(*id)) return true;
    const auto last = std::find_if(prompt.ids.rbegin(), prompt.ids.rend(), [&](TokenId other) {
      return !trim(tokenizer.detokenize({&other, 1}, false)).empty();
    });
    return last != prompt.ids.rend() && *last == *id;
  };
  if (ends_with(kReasoningOpener)) return Reasoning::begun;
  return ends_with(kReasoningCloser) ? Reasoning::none : Reasoning::possible;
}

std::vector<std::string> OutputFormat::call_starts() const {
  std::vector<std::string> starts;
  starts.reserve(tools.size());
  for (const std::string& tool : tools)
    starts.push_back(fmt::format("{}{}{}", syntax->before_name, tool, syntax->after_name));
  return starts;
}

std::vector<TokenId> OutputFormat::find_special_markers(const Tokenizer& tokenizer) {
  std::vector<std::string_view> markers;
  if (reasoning != Reasoning::none) markers = {kReasoningOpener, kReasoningCloser};
  if (!tools.empty()) markers.insert(markers.end(), {syntax->opener, "</tool_call>"});
  std::vector<TokenId> ids;
  for (const std::string_view marker : markers) {
    const std::optional<TokenId> id = marker.empty() ? std::nullopt : tokenizer.id_of(marker);
    if (!id || !tokenizer.is_special(*id)) continue;
    ids.push_back(*id);
    special_markers.push_back(marker);
  }
  return ids;
}

std::string OutputFormat::spelled(std::string_view text) const {
  std::string bytes(text);
  for (const std::string_view marker : special_markers) {
    if (const size_t at = bytes.find(marker); at != std::string::npos)
      bytes.replace(at, marker.size(), marked_as_special(marker));
  }
  return bytes;
}

}  // namespace kbit::text
