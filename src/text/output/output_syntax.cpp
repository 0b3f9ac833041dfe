#include "text/output/output_syntax.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_numbers.h"
#include "text/chat/chat_format.h"
#include "text/output/call_pattern.h"
#include "text/output/history.h"
#include "text/output/output_parser.h"

namespace kbit::text {

extern const ToolSyntax kHermesCalls, kMistralListCalls, kMistralCalls, kQwen3CoderCalls,
    kGemma4Calls, kHarmonyCalls, kMuseGlimmerCalls, kGlm45Calls, kGlm47Calls, kLfm2Calls,
    kOlmo3Calls, kLlama3JsonCalls, kGlm4Calls, kFirstGlm4Calls, kDeepSeekV3Calls, kDeepSeekV31Calls,
    kDeepSeekV3ObjectCalls, kDeepSeekV31ObjectCalls;
extern const ReasoningSyntax kHarmonyChannels, kMuseGlimmerChannels, kGemma4Thoughts,
    kMistralThoughts;

namespace {

// Detection tries the syntaxes in this order.
constexpr std::array kToolSyntaxes{&kHermesCalls,
                                   &kMistralListCalls,
                                   &kMistralCalls,
                                   &kQwen3CoderCalls,
                                   &kGemma4Calls,
                                   &kHarmonyCalls,
                                   &kMuseGlimmerCalls,
                                   &kGlm45Calls,
                                   &kGlm47Calls,
                                   &kLfm2Calls,
                                   &kOlmo3Calls,
                                   &kLlama3JsonCalls,
                                   &kGlm4Calls,
                                   &kFirstGlm4Calls,
                                   &kDeepSeekV3Calls,
                                   &kDeepSeekV31Calls,
                                   &kDeepSeekV3ObjectCalls,
                                   &kDeepSeekV31ObjectCalls};
constexpr std::array kReasoningSyntaxes{&kHarmonyChannels, &kMuseGlimmerChannels, &kGemma4Thoughts,
                                        &kMistralThoughts, &kThinkTags};

/// The sample has tools, because a model may have a separate template for conversations with them.
constexpr std::string_view kSampleCall = R"({"add_generation_prompt": false,
    "tools": [{"type": "function", "function": {"name": "mark", "description": "A tool",
      "parameters": {"type": "object", "required": ["key"],
        "properties": {"key": {"type": "string", "description": "A key"}}}}}],
    "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "",
      "tool_calls": [{"id": "call12345", "type": "function",
        "function": {"name": "mark", "arguments": {"key": "value"}}}]}]})";

bool holds_sample_call(const ToolSyntax& syntax, std::string_view text) {
  if (syntax.opener.empty()) {
    // The other heads could be the inside of an unknown syntax's markers.
    const std::array<std::string, 1> tools{"mark"};
    while (!text.empty() && !match_pattern(syntax.heads[0], text, tools).is_whole())
      text.remove_prefix(1);
  } else {
    text.remove_prefix(std::min(text.find(syntax.opener), text.size()));
  }
  const std::vector<ToolCall> calls = find_tool_calls(syntax, text, "mark");
  return !calls.empty() && Json::parse(calls[0].arguments) == Json{{"key", "value"}};
}

template <class Syntax, size_t Count, class Predicate>
const Syntax* first_syntax(const std::array<const Syntax*, Count>& all, const Predicate& holds) {
  const auto found = std::ranges::find_if(all, [&](const Syntax* one) { return holds(*one); });
  return found != all.end() ? *found : nullptr;
}

}  // namespace

std::span<const ToolSyntax* const> tool_syntaxes() {
  return kToolSyntaxes;
}

std::span<const ReasoningSyntax* const> reasoning_syntaxes() {
  return kReasoningSyntaxes;
}

const ToolSyntax* find_tool_syntax(std::string_view name) {
  // vLLM has two parsers for this syntax.
  if (name == "qwen3_xml") return &kQwen3CoderCalls;
  return first_syntax(kToolSyntaxes, [&](const ToolSyntax& syntax) { return syntax.name == name; });
}

const ReasoningSyntax* find_reasoning_syntax(std::string_view name) {
  return first_syntax(kReasoningSyntaxes, [&](const ReasoningSyntax& syntax) {
    return std::ranges::count(syntax.names, name) > 0;
  });
}

const ToolSyntax* detect_tool_syntax(const ChatFormat& format) {
  const std::string sample = format.render_sample(kSampleCall);
  return first_syntax(kToolSyntaxes, [&](const ToolSyntax& syntax) {
    return syntax.detect != nullptr ? syntax.detect(format) : holds_sample_call(syntax, sample);
  });
}

bool writes_opener_of(const ToolSyntax& syntax, const ChatFormat& format) {
  const std::string_view head = syntax.heads[0];
  const std::string_view opener =
      syntax.opener.empty() ? head.substr(0, head.find_first_of("~$")) : syntax.opener;
  return format.render_sample(kSampleCall).find(opener) != std::string::npos;
}

const ReasoningSyntax* detect_reasoning_syntax(const ChatFormat& format) {
  const std::string source = format.template_source();
  return first_syntax(kReasoningSyntaxes, [&](const ReasoningSyntax& syntax) {
    return std::ranges::any_of(syntax.signatures, [&](std::string_view signature) {
      return source.find(signature) != std::string::npos;
    });
  });
}

std::vector<TokenId> syntax_stop_ids(const ChatFormat& format, const Tokenizer& tokenizer) {
  std::vector<TokenId> ids;
  const ReasoningSyntax* syntax = detect_reasoning_syntax(format);
  if (syntax == nullptr) return ids;
  for (const std::string_view token : syntax->stop_tokens) {
    if (const std::optional<TokenId> id = tokenizer.id_of(token)) ids.push_back(*id);
  }
  return ids;
}

void OutputSyntax::check_effort(const Json& request, const ChatFormat& format) const {
  constexpr const char* kKey = "reasoning_effort";
  if (reasoning == nullptr || reasoning->efforts.empty()) return;
  const auto own = request.find("chat_template_kwargs");
  const bool is_own = own != request.end() && own->contains(kKey);
  const Json& variables = is_own ? *own : format.default_variables();
  if (!variables.contains(kKey)) return;
  if (std::ranges::count(reasoning->efforts, string_member(variables, kKey)) > 0) return;
  throw error("the model does not take the reasoning effort {}", dump_json(variables.at(kKey)))
      .cure("choose one of {}, or leave it out{}", fmt::join(reasoning->efforts, ", "),
            is_own ? "" : spell_options(" of --chat-template-kwargs"));
}

void OutputSyntax::adapt(Json& request) const {
  if (tools != nullptr && tools->split_answers != nullptr)
    tools->split_answers(request["messages"]);
  if (tools != nullptr && tools->adapt != nullptr) tools->adapt(request);
  if (reasoning != nullptr && reasoning->adapt != nullptr) reasoning->adapt(request);
}

}  // namespace kbit::text
