#include "train/data/chat_labels.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/output/call_pattern.h"
#include "text/output/message_placement.h"
#include "text/output/role_probe.h"
#include "train/data/messages.h"

namespace kbit::train {
namespace {

/// A placeholder answer, which reveals where a format puts answers.
constexpr std::string_view kProbeAnswer = "Probe0Answer";
constexpr std::string_view kProbeReasoning = "Probe0Reasoning";

/// Returns a history so short that a format finds nothing in it to rewrite.
Json shortest_history() {
  return Json::array({make_message("user", "Hi")});
}

Json followed_by(Json messages, Json message) {
  messages.push_back(std::move(message));
  return messages;
}

Json probe_exchange() {
  return followed_by(shortest_history(), make_message("assistant", kProbeAnswer));
}

struct SplitReasoning {
  std::string reasoning;
  /// The message without its reasoning.
  Json bare;
};

/// Reasoning is a member of a message, or a think block at the start of its content.
SplitReasoning split_reasoning(const Json& message) {
  SplitReasoning split{std::string(trim(message.value("reasoning_content", ""))), message};
  split.bare.erase("reasoning_content");
  const std::string_view content = message["content"].get_ref<const std::string&>();
  const size_t end = content.find(text::kThinkTags.closer);
  if (!split.reasoning.empty() || end == std::string_view::npos) return split;

  std::string_view block = trim(content.substr(0, end));
  if (block.starts_with(text::kThinkTags.opener))
    block.remove_prefix(text::kThinkTags.opener.size());
  split.reasoning = trim(block);
  split.bare["content"] = trim(content.substr(end + text::kThinkTags.closer.size()));
  return split;
}

bool may_lose_system_text(const text::ChatFormat& format, const text::OutputSyntax& syntax) {
  text::RoleProbe probe(format, syntax, /*has_tools=*/false);
  return probe.outcome({"system", "user", "assistant"}) != text::RoleProbe::Outcome::shown;
}

}  // namespace

ChatLabeller::ChatLabeller(text::ChatFormat format, const text::Tokenizer& tokenizer,
                           const EndTokens& ends, CompatVersion compat)
    : format_(std::move(format)), tokenizer_(tokenizer), ends_(ends), compat_(compat) {
  if (compat < CompatVersion::v3) return;
  syntax_ = {text::detect_reasoning_syntax(format_), text::detect_tool_syntax(format_)};
  moves_system_text_ = compat >= CompatVersion::v5 && may_lose_system_text(format_, syntax_);
  if (syntax_.reasoning == nullptr) return;
  tags_ = syntax_.reasoning;
  Json request{{"messages", probe_exchange()}, {"add_generation_prompt", false}};
  request["messages"].back()["reasoning_content"] = kProbeReasoning;
  syntax_.adapt(request);
  renders_reasoning_ =
      format_.render_sample(request.dump()).find(kProbeReasoning) != std::string::npos;
}

void ChatLabeller::normalize(ChatSample& chat) const {
  for (Json& message : chat.messages) {
    if (message["role"] != "assistant") continue;
    message["content"] = std::string(ends_.strip(message["content"].get_ref<const std::string&>()));
    if (!renders_reasoning_ || message.contains("reasoning_content")) continue;
    auto [reasoning, bare] = split_reasoning(message);
    message = std::move(bare);
    if (!reasoning.empty()) message["reasoning_content"] = reasoning;
  }
  if (compat_ < CompatVersion::v3) return;
  // Messages are about to move, so a weight marks the prompt's answers instead of their index.
  for (size_t i = 0; i < std::min(chat.prompt_messages, chat.messages.size()); ++i) {
    if (chat.messages[i]["role"] == "assistant") chat.messages[i]["weight"] = 0;
  }
  chat.prompt_messages = 0;
  text::place_messages(chat.messages, format_, syntax_, chat.context.contains("tools"));
  if (syntax_.tools != nullptr && syntax_.tools->split_answers != nullptr)
    syntax_.tools->split_answers(chat.messages);
}

LabelledChat ChatLabeller::label(ChatSample chat, std::int64_t max_length) const {
  normalize(chat);
  if (chat.trains_prompt) return {.examples = {whole(chat)}};

  LabelledChat result;
  Example example;
  TokenIds tail;
  const auto finish_example = [&] {
    extend(example, tail, false);
    result.examples.push_back(std::exchange(example, {}));
  };
  for (size_t i = 0; i < chat.messages.size(); ++i) {
    if (!chat.is_answer(i)) continue;
    const RenderedChat prompt = render(chat, chat.slice(0, i), true);
    if (!starts_with(prompt.ids, example.ids)) finish_example();
    extend(example, std::span(prompt.ids).subspan(example.ids.size()), false);

    Reply answer = answer_to(chat, i, prompt);
    close(chat, i, answer, result);
    if (const std::string reasoning = split_reasoning(chat.messages[i]).reasoning;
        !reasoning.empty()) {
      // The expected text is tokenized too, since the tokenizer may normalize it.
      const std::string expected = detokenized(tokenizer_.encode(reasoning, false));
      if (detokenized(answer.trained).find(trim(expected)) == std::string::npos) {
        result.lost_reasoning = true;
      }
    }
    extend(example, answer.lead, compat_ >= CompatVersion::v3);
    extend(example, answer.trained, true);
    tail = std::move(answer.tail);
    if (std::ssize(prompt.ids) >= max_length) break;
  }
  finish_example();
  return result;
}

TokenIds ChatLabeller::tokenize(ChatSample chat, bool as_prompt) const {
  normalize(chat);
  return render(chat, chat.messages, as_prompt).ids;
}

RenderedChat ChatLabeller::render(const ChatSample& chat, Json messages, bool as_prompt) const {
  if (moves_system_text_) {
    text::RoleProbe probe(format_, syntax_, chat.context.contains("tools"));
    text::keep_system_text(messages, probe);
  }
  Json request = chat.context;
  request["messages"] = std::move(messages);
  request["add_generation_prompt"] = as_prompt;
  syntax_.adapt(request);
  return format_.render(request);
}

std::string ChatLabeller::detokenized(const TokenIds& ids) const {
  return tokenizer_.detokenize(ids, false);
}

std::optional<TokenIds> ChatLabeller::continuation(const ChatSample& chat, Json history,
                                                   const RenderedChat& prompt,
                                                   const Json& message) const {
  const TokenIds ids = render(chat, followed_by(std::move(history), message), false).ids;
  if (starts_with(ids, prompt.ids))
    return TokenIds(ids.begin() + std::ssize(prompt.ids), ids.end());
  const std::string before = detokenized(prompt.ids);
  if (!detokenized(ids).starts_with(before)) return {};
  return ids_from(tokenizer_, ids, before.size());
}

TokenIds ChatLabeller::without_header(const ChatSample& chat, const Json& message) const {
  const TokenIds ids = render(chat, followed_by(shortest_history(), message), false).ids;
  const std::string text = detokenized(ids);
  const std::string probed = detokenized(render(chat, probe_exchange(), false).ids);
  const std::string header = probed.substr(0, probed.rfind(kProbeAnswer));
  const size_t offset =
      utf8::floor_boundary(text, std::ranges::mismatch(text, header).in1 - text.begin());
  return ids_from(tokenizer_, ids, offset);
}

std::optional<ChatLabeller::Reply> ChatLabeller::skip_reasoning(const ChatSample& chat,
                                                                size_t index,
                                                                const RenderedChat& prompt,
                                                                Json message) const {
  message["reasoning_content"] = kProbeReasoning;
  const std::optional<TokenIds> ids = continuation(chat, chat.slice(0, index), prompt, message);
  const std::string text = ids ? detokenized(*ids) : "";
  const size_t closer = text.find(tags_->closer);
  if (!ids || !text.starts_with(kProbeReasoning) || closer == std::string::npos) return {};
  const size_t start =
      std::min(text.find_first_not_of(text::kBlanks, closer + tags_->closer.size()), text.size());
  const std::string lead = text.substr(kProbeReasoning.size(), start - kProbeReasoning.size());
  return Reply{.lead = encode_continuation(tokenizer_, lead, 0),
               .trained = ids_from(tokenizer_, *ids, start)};
}

ChatLabeller::Reply ChatLabeller::answer_to(const ChatSample& chat, size_t index,
                                            const RenderedChat& prompt) const {
  const Json& message = chat.messages[index];
  const auto [reasoning, bare] = split_reasoning(message);
  const bool opens_think = trim(prompt.text).ends_with(tags_->opener);

  if (!opens_think || !reasoning.empty()) {
    std::optional<TokenIds> ids = continuation(chat, chat.slice(0, index), prompt, message);
    // Some formats write a history in another way once an answer follows it.
    if (!ids) {
      ids = continuation(chat, shortest_history(), render(chat, shortest_history(), true), message);
    }
    if (ids) return {.trained = std::move(*ids)};
  } else if (renders_reasoning_) {
    if (std::optional<Reply> reply = skip_reasoning(chat, index, prompt, bare)) return *reply;
  }

  // The prompt ends in something that a finished answer does not start with.
  const TokenIds body = without_header(chat, bare);
  if (!opens_think) return {.trained = body};
  TokenIds block = encode_continuation(
      tokenizer_, fmt::format("{}\n{}\n\n", reasoning, tags_->closer), reasoning.size());
  if (reasoning.empty()) return {.lead = std::move(block), .trained = body};
  block.insert(block.end(), body.begin(), body.end());
  return {.trained = std::move(block)};
}

void ChatLabeller::close(const ChatSample& chat, size_t index, Reply& answer,
                         LabelledChat& result) const {
  TokenIds& ids = answer.trained;
  auto end = std::ranges::find_if(ids, [&](TokenId id) { return ends_.contains(id); });
  if (end != ids.end()) {
    answer.tail.assign(end + 1, ids.end());
    ids.erase(end + 1, ids.end());
    return;
  }

  const std::string written = closing(chat);
  if (!written.empty()) {
    while (end != ids.begin() && trim(detokenized({end[-1]})).empty()) --end;
  }
  if (trim(written).empty()) {
    ids.erase(end, ids.end());
    ids.push_back(end_after(chat, index));
  } else {
    answer.tail.assign(end, ids.end());
    ids.erase(end, ids.end());
    result.non_stop_closing = trim(written);
  }
}

TokenId ChatLabeller::end_after(const ChatSample& chat, size_t index) const {
  std::string role = chat.messages[index].contains("tool_calls") ? "tool" : "user";
  if (index + 1 < chat.messages.size() && is_result_role(chat.messages[index + 1]["role"])) {
    role = chat.messages[index + 1]["role"].get<std::string>();
  }
  // GLM stops at the token that opens the next turn.
  const TokenIds before = render(chat, probe_exchange(), false).ids;
  const TokenIds after =
      render(chat, followed_by(probe_exchange(), make_message(role, "Hi")), false).ids;
  const auto opening = std::ranges::mismatch(before, after).in2;
  return opening != after.end() && ends_.contains(*opening) ? *opening : ends_.default_id();
}

std::string ChatLabeller::closing(const ChatSample& chat) const {
  const std::string text = render(chat, probe_exchange(), false).text;
  const size_t at = text.rfind(kProbeAnswer);
  if (at == std::string::npos) {
    throw error("the chat template leaves out the assistant's answers")
        .cure("give another with --chat-template FILE");
  }
  return text.substr(at + kProbeAnswer.size());
}

Example ChatLabeller::whole(const ChatSample& chat) const {
  TokenIds ids = render(chat, chat.messages, false).ids;
  if (chat.messages.back()["role"] == "assistant" && trim(closing(chat)).empty()) {
    ids.push_back(end_after(chat, chat.messages.size() - 1));
  }
  Example example;
  extend(example, ids, true);
  return example;
}

}  // namespace kbit::train
