// Reads the conversation of a request to /v1/responses.
#include "server/routes/messages.h"
#include "server/routes/openai_chat.h"

namespace kbit::server {
namespace {

/// Joins the items of one assistant turn (reasoning, text and tool calls) into one message.
class ItemReader {
 public:
  ItemReader(Json& messages, Reservation& memory) : messages_(messages), memory_(memory) {}

  Json& add(std::string_view role, const std::string& content) {
    messages_.push_back(Json::object());
    messages_.back()["role"] = role;
    messages_.back()["content"] = content;
    return messages_.back();
  }

  void read(Fields& item) {
    const std::string type = item.text("type").value_or("message");
    if (type == "message") {
      const Json message = read_message(item, memory_);
      const std::string content = message["content"].get<std::string>();
      if (message["role"] == "assistant" && has_open_answer() && !has_text(messages_.back())) {
        messages_.back()["content"] = content;
      } else {
        add(message["role"].get<std::string>(), content);
      }
    } else if (type == "reasoning") {
      const std::string text = read_content(item, "content").value_or("");
      if (!text.empty()) add("assistant", "")["reasoning_content"] = text;
    } else if (type == "function_call") {
      Json call = read_call(item, item.required_text("call_id"), memory_);
      (has_open_answer() ? messages_.back() : add("assistant", ""))["tool_calls"].push_back(
          std::move(call));
    } else if (type == "function_call_output") {
      const std::optional<std::string> output = read_content(item, "output");
      if (!output) throw item.invalid("output", "a string");
      add("tool", *output)["tool_call_id"] = item.required_text("call_id");
    } else {
      throw item.invalid("type", "message, reasoning, function_call or function_call_output");
    }
  }

 private:
  static bool has_text(const Json& message) {
    return !message["content"].get_ref<const std::string&>().empty();
  }
  bool has_open_answer() { return !messages_.empty() && messages_.back()["role"] == "assistant"; }

  Json& messages_;
  Reservation& memory_;
};

}  // namespace

ChatRequest read_responses_input(Fields& body, Reservation& memory) {
  ChatRequest chat;
  ItemReader reader(chat.messages, memory);
  if (const auto instructions = body.text("instructions")) reader.add("system", *instructions);
  const Json* input = body.any("input");
  if (input == nullptr || input->empty())
    throw body.invalid("input", "a string or a list of items");
  if (input->is_string()) {
    reader.add("user", input->get<std::string>());
  } else {
    for (Fields& item : body.sections("input")) reader.read(item);
  }

  if (std::optional<Fields> text = body.section("text")) {
    chat.response_format = read_response_format(*text, "format", nullptr);
    text->unsupported("verbosity", R"("medium")");
    text->finish();
  }
  if (std::optional<Fields> reasoning = body.section("reasoning")) {
    chat.reasoning_effort = reasoning->text("effort");
    // Summaries are ignored, since the full reasoning is returned.
    reasoning->accept({"summary", "generate_summary"});
    reasoning->finish();
  }
  read_tools(body, ToolShape::flat, chat);
  read_tool_choice(body, ToolShape::flat, chat);
  read_template_fields(body, chat);
  return chat;
}

}  // namespace kbit::server
