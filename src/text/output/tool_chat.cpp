#include "text/output/tool_chat.h"

#include <optional>
#include <string>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/chat/tool_fallback.h"
#include "text/output/output_syntax.h"

namespace kbit::text {
namespace {

/// Whether the template lists tools and asks for the fallback's calls, as SmolLM3's does.
bool asks_for_fallback_calls(const ChatFormat& chat) {
  const Json probe = tool_probe(true, false);
  return renders_probes(chat, probe) == true &&
         chat.render(probe).text.find(kFallbackCalls.opener) != std::string::npos;
}

ToolChat implied_tool_chat(const ChatFormat& chat, const ToolSyntax* forced) {
  const ToolSyntax* own = detect_tool_syntax(chat);
  const std::string source = chat.template_source();
  // A syntax with its own detection needs no template that renders `tool_calls`. The fallback may
  // replace it, unless chats are built from ids and so have no template to extend.
  const bool is_overruled = own != nullptr && forced != nullptr && forced->name != own->name;
  if (chat.is_built_from_ids() || (own != nullptr && own->detect != nullptr && !is_overruled))
    return {chat, own};
  if (has_tool_prelude(source)) {
    const std::optional<std::string> current = with_current_prelude(source);
    return {current ? chat.with_template(*current) : chat, &kFallbackCalls};
  }
  if (source.empty() ||
      renders_probes(chat, with_probe_result(tool_probe(true, true), "tool")) == true)
    return {chat.for_tools(), own};
  const auto extend = asks_for_fallback_calls(chat) ? with_call_prelude : with_tool_prelude;
  const ChatFormat extended = chat.with_template(extend(source, chat.needs_parts()));
  return {extended, detect_tool_syntax(extended) != nullptr ? &kFallbackCalls : nullptr};
}

}  // namespace

ToolChat find_tool_chat(const ChatFormat& chat, std::string_view parser) {
  const ToolSyntax* forced = find_tool_syntax(parser);
  ToolChat found = implied_tool_chat(chat, forced);
  if (forced == nullptr || (found.syntax != nullptr && found.syntax->name == forced->name))
    return found;
  // Constrained decoding steers a call into the parser's spelling, once it has begun.
  if (found.syntax == nullptr && writes_opener_of(*forced, found.format))
    return {found.format, forced};

  const auto contradiction = [&] {
    if (found.syntax == nullptr)
      return error("the chat template does not write tool calls in the {} format", forced->name);
    if (found.syntax == &kFallbackCalls)
      return error("the chat template does not support tools, so they use the hermes format");
    return error("the chat template writes tool calls in the {} format", found.syntax->name);
  };
  throw contradiction().cure("drop --tool-call-parser {}, or give a --chat-template for it",
                             parser);
}

}  // namespace kbit::text
