#include "server/routes/anthropic/history.h"

#include <string_view>
#include <utility>
#include <vector>

#include "server/routes/anthropic/signature.h"

namespace kbit::server::anthropic {
namespace {

/// Claude Code starts its system prompt with this note to Anthropic's servers. It is not meant for
/// the model, and since it can change with each request, it would defeat the prefix cache.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header:";

void append_line(std::string& text, std::string_view line) {
  if (!text.empty() && !line.empty()) text += '\n';
  text += line;
}

void append_line(Json& text, std::string_view line) {
  if (text.is_null()) text = "";
  append_line(text.get_ref<std::string&>(), line);
}

/// Reads the member `key`, which is a string or a list of blocks. Passes each text to `on_text`,
/// and each other block with its type to `on_block`.
template <class OnText, class OnBlock>
void read_blocks(Fields& parent, const char* key, const OnText& on_text, const OnBlock& on_block) {
  const Json* content = parent.any(key);
  if (content == nullptr) return;
  if (content->is_string()) return on_text(content->get_ref<const std::string&>());
  if (!content->is_array()) throw parent.invalid(key, "a string or a list of blocks");
  for (Fields& block : parent.sections(key)) {
    const std::string type = block.required_text("type");
    type == "text" ? on_text(block.required_text("text")) : on_block(type, block);
  }
}

class HistoryReader {
 public:
  void read_system(Fields& parent, const char* key) {
    std::string text;
    read_blocks(
        parent, key,
        [&](const std::string& part) {
          if (!part.starts_with(kBillingHeader) || part.find('\n') != std::string::npos)
            append_line(text, part);
        },
        [&](const std::string& type, Fields& block) { change_tool(type, block); });
    if (!text.empty()) add("system")["content"] = std::move(text);
  }

  /// `is_past` says whether a later message is the user's.
  void read_message(Fields& message, bool is_past) {
    const std::string role = message.required_text("role");
    if (role == "system") {
      const std::string clear_at = message.text("clear_at").value_or("never");
      if (clear_at != "never" && clear_at != "next_user_message")
        throw message.invalid("clear_at", "never or next_user_message");
      const size_t before = history.messages.size();
      read_system(message, "content");
      if (is_past && clear_at != "never" && history.messages.size() > before)
        history.messages.erase(before);
      if (auto config = message.section("output_config")) history.output_config = std::move(config);
    } else if (role != "user" && role != "assistant") {
      throw message.invalid("role", "user, assistant or system");
    } else if (message.any("content") == nullptr) {
      throw message.invalid("content", "a string or a list of blocks");
    } else {
      role == "user" ? read_user(message) : read_assistant(message);
    }
    message.finish();
  }

  History history;

 private:
  Json& add(std::string_view role) {
    history.messages.push_back({{"role", role}, {"content", ""}});
    return history.messages.back();
  }

  /// Returns the message to append to. Consecutive messages of one role form a single turn.
  Json& turn_of(const char* role) {
    Json& messages = history.messages;
    return !messages.empty() && messages.back()["role"] == role ? messages.back() : add(role);
  }

  void change_tool(const std::string& type, Fields& block) {
    if (type != "tool_addition" && type != "tool_removal")
      throw block.invalid("type", "text, tool_addition or tool_removal");
    std::optional<Fields> tool = block.section("tool");
    if (!tool) throw block.invalid("tool", "an object");
    if (tool->required_text("type") != "tool_reference")
      throw tool->invalid("type", "tool_reference");
    history.tool_changes[tool->required_text("name")] = type == "tool_addition";
  }

  /// Templates expect results directly after their calls, so the user's text comes last.
  void read_user(Fields& message) {
    std::string text;
    bool has_results = false;
    read_blocks(
        message, "content", [&](const std::string& part) { append_line(text, part); },
        [&](const std::string& type, Fields& block) {
          if (type != "tool_result")
            throw block.invalid("type", "text or tool_result, since the model reads only text,");
          read_result(block);
          has_results = true;
        });
    if (!text.empty() || !has_results) append_line(turn_of("user")["content"], text);
  }

  void read_result(Fields& result) {
    std::string text;
    read_blocks(
        result, "content", [&](const std::string& part) { append_line(text, part); },
        [&](const std::string& type, Fields& block) {
          if (type != "tool_reference")
            throw block.invalid("type", "text or tool_reference, since the model reads only text,");
          const std::string name = block.required_text("tool_name");
          history.tool_changes[name] = true;
          append_line(text, fmt::format("The tool {} is now available.", name));
        });
    const std::string status = result.text("status").value_or("completed");
    if (status != "completed" && status != "failed")
      throw result.invalid("status", "completed or failed");
    // Chat templates have no flag for a failed call.
    if (result.flag("is_error").value_or(status == "failed")) text.insert(0, "Error: ");
    Json& message = add("tool");
    message["content"] = std::move(text);
    message["tool_call_id"] = result.required_text("tool_use_id");
  }

  void read_assistant(Fields& message) {
    Json& turn = turn_of("assistant");
    read_blocks(
        message, "content", [&](const std::string& part) { append_line(turn["content"], part); },
        [&](const std::string& type, Fields& block) {
          if (type == "tool_use") return turn["tool_calls"].push_back(read_tool_use(block));
          // Only Anthropic can decrypt redacted thinking.
          if (type == "redacted_thinking") return;
          if (type != "thinking") throw block.invalid("type", "text, thinking or tool_use");
          std::string thinking = block.required_text("thinking");
          if (thinking.empty()) thinking = thinking_in(block.text("signature").value_or(""));
          if (!thinking.empty()) append_line(turn["reasoning_content"], thinking);
        });
  }

  static Json read_tool_use(Fields& block) {
    const Json* input = block.object("input");
    if (input == nullptr) throw block.invalid("input", "an object");
    Json call;
    call["id"] = block.required_text("id");
    call["type"] = "function";
    call["function"]["name"] = block.required_text("name");
    call["function"]["arguments"] = *input;
    return call;
  }
};

}  // namespace

History read_history(Fields& body) {
  HistoryReader reader;
  reader.read_system(body, "system");
  std::vector<Fields> given = body.sections("messages");
  size_t last_user = given.size();
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i].text("role") == "user") last_user = i;
  }
  for (size_t i = 0; i < given.size(); ++i) reader.read_message(given[i], i < last_user);
  if (last_user == given.size()) throw body.invalid("messages", "a list with a user's message");

  History& history = reader.history;
  const Json& last = history.messages.back();
  if (last == Json{{"role", "assistant"}, {"content", ""}}) {
    history.messages.erase(history.messages.size() - 1);
  } else {
    history.ends_with_prefill = last["role"] == "assistant";
  }
  return std::move(history);
}

}  // namespace kbit::server::anthropic
