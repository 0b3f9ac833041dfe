#include "text/chat/prefill.h"

#include <algorithm>
#include <random>
#include <string_view>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"

namespace kbit::text {
namespace {

constexpr std::string_view kPrefillBlanks = " \t\n\r\f\v";

/// The mark is random, so that no message contains it.
const std::string& prefill_mark() {
  static const std::string kMark =
      fmt::format("PREFILL{}X{}X", std::random_device()(), std::random_device()());
  return kMark;
}

/// Returns the last text of a message's content, or null if it has none.
template <class Message>
Message* last_text_of(Message& message) {
  if (!message.contains("content")) return nullptr;
  Message* text = &message["content"];
  if (text->is_array() && !text->empty() && text->back().contains("text"))
    text = &text->back()["text"];
  return text->is_string() ? text : nullptr;
}

}  // namespace

std::optional<std::string> find_prefill(const Json& conversation) {
  const auto continues = conversation.find("continue_final_message");
  if (continues == conversation.end() || *continues != true) return {};
  const Json* text = last_text_of(conversation["messages"].back());
  return text != nullptr ? text->get<std::string>() : "";
}

Error constrained_prefill_error() {
  return error(
             "a final message cannot be continued under a response format or a required tool call")
      .cure("leave out one of them");
}

std::string mark_prefill(Json& messages) {
  Json& last = messages.back();
  if (last.contains("tool_calls") && !last["tool_calls"].empty()) {
    throw error("the final message has tool calls, so the model cannot continue it")
        .cure("add the results of the calls");
  }
  Json* text = last_text_of(last);
  if (text == nullptr)
    throw error("the final message has no text to continue").cure("give it a content");
  std::string prefill = text->get<std::string>();
  // The space shows whether the template trims the content.
  *text = prefill + prefill_mark() + ' ';
  return prefill;
}

void cut_after_prefill(jinja::Rendered& rendered, const std::string& prefill) {
  std::string& text = rendered.text;
  const size_t at = text.rfind(prefill_mark());
  const bool is_trimmed =
      at != std::string::npos && text.compare(at + prefill_mark().size(), 1, " ") != 0;
  if (at != std::string::npos) text.resize(at);
  if (at == std::string::npos || !trim(text).ends_with(trim(prefill))) {
    throw error("the chat template drops or changes the final message, so it cannot be continued")
        .cure("give another template with --chat-template FILE, or continue a raw prompt");
  }
  if (is_trimmed) text.resize(text.find_last_not_of(kPrefillBlanks) + 1);
  std::erase_if(rendered.untrusted, [&](const auto& span) { return span.begin >= text.size(); });
  for (auto& span : rendered.untrusted) span.end = std::min(span.end, text.size());
}

}  // namespace kbit::text
